"""Trains a GPT with checkpoints. Run it again, and it goes on from the last one.

python examples/train_gpt.py FOLDER            # on one worker
python examples/train_gpt_sharded.py FOLDER    # on four, none of which has room for half of it
"""

import gpt

import farhand as fh

WORDS, LENGTH, ROWS = 64, 16, 4


def main(settings):
    limits = {"memory_limit": settings.memory, "spill_limit": 0}
    cluster = fh.LocalCluster(settings.workers, data_root=settings.folder, **limits)
    with cluster, fh.connect(cluster) as session, fh.Mesh(session.devices()) as mesh:
        train(settings, place=lambda x: mesh.shard(x, "all"))


def train(settings, place):
    fh.random.seed(0)
    weights = gpt.new_weights(WORDS, LENGTH, settings.width, settings.layers, place)
    optimizer = fh.optim.Adam(weight_decay=0.1)
    schedule = fh.optim.cosine_schedule(1e-3, 100, warmup=5)
    checkpoint = fh.Checkpoint("gpt", weights, optimizer=optimizer)

    def step(tokens):
        loss, gradients = fh.value_and_grad(gpt.loss)(weights, tokens)
        optimizer.apply(fh.optim.clip_by_global_norm(gradients, 1.0, in_place=True)[0], weights)
        return loss

    run = step if settings.eager else fh.function(step)
    for number in range((checkpoint.restore() or 0) + 1, settings.steps + 1):
        optimizer.learning_rate = schedule(number - 1)
        loss = run(place(gpt.batch(number, ROWS, LENGTH, WORDS)))
        print(f"step {number}: loss {float(loss):.5f}", flush=True)
        if number % 20 == 0 or number == settings.steps:
            checkpoint.save(number)


if __name__ == "__main__":
    main(gpt.settings())
