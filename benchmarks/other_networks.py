"""`networks` on sizes on which nothing was tuned, and at ten times the rows, the lanes and the steps."""

from benchmarks import networks

SWEEPS = [
    ((40, 64, 16, 4), 4000, 32, 4000),
    ((50, 128, 3), 4000, 32, 4000),
    ((300, 400, 20), 4000, 32, 800),
    ((64, 128, 10), 4000, 32, 1600),
    ((64, 128, 10), 40_000, 32, 1600),
    ((64, 128, 10), 4000, 320, 1600),
    ((64, 128, 10), 4000, 32, 16_000),
]
TRANSFORMERS = [(32, 4000, 200), (32, 40_000, 200), (32, 4000, 2000)]

if __name__ == "__main__":
    networks.main(SWEEPS, TRANSFORMERS, rounds=2)
