def train(run, *, rate=1, steps=10):
    for step in range(1, steps + 1):
        run.log({"step": 10 * step, "loss": rate * step, "accuracy": rate / step})
