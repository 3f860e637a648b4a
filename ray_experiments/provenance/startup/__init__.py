"""The directory that is put first on PYTHONPATH, so that Python loads `sitecustomize` from it."""
