"""A sweep on CPUs and GPUs. Run: python train.py --multirun gpus=0,1 rate=0.1,0.5"""

import logging
import os
import socket

import hydra

log = logging.getLogger(__name__)


@hydra.main(config_path=".", config_name="config", version_base="1.2")
def train(config):
    weight = 0.0
    for _ in range(10):
        weight -= config.rate * 2 * (weight - 3)
    loss = (weight - 3) ** 2
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    log.info("loss %.3f on %s with GPUs [%s]", loss, socket.gethostname(), gpus)
    return loss  # for an optimising sweeper


if __name__ == "__main__":
    train()
