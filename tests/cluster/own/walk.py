"""A training function that saves a checkpoint half way, where a test can then hold it up."""

import pickle

from holding import check_in


def train(run, *, drift):
    saved = run.folder / "state.pickle"
    start, position, rng = 0, 0.0, run.rng
    if run.resumed:
        start, position, rng = pickle.loads(saved.read_bytes())
    print("walking from step", start)
    for step in range(start, 10):
        if step == 5 and not run.resumed:
            saved.write_bytes(pickle.dumps((step, position, rng)))
            run.checkpoint()
        if step == 5:
            check_in("function", resumed=run.resumed)
        position += drift + rng.normal()
        yield {"return": position}
    (run.folder / "model.txt").write_text(repr(position))
