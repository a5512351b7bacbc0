"""Trains one U-Net of a two-stage text-to-image cascade on Fashion-MNIST, and resumes by itself.

torchrun --nproc-per-node 2 examples/cascade.py examples/cascade.json
"""

import sys
from contextlib import nullcontext
from itertools import chain, repeat
from pathlib import Path
from unittest import mock

import fashion_mnist
import torch
from cascade_config import Config, read_config
from torch import nn
from torch.utils.data import DataLoader
from torchvision.utils import save_image
from transformers import AutoTokenizer, T5Config, T5EncoderModel

import gradwire as gw

# On import, imagen_pytorch downloads a T5's config, only for a default that is not used here.
with mock.patch.object(T5Config, "from_pretrained", return_value=T5Config()):
    from imagen_pytorch import Imagen, Unet


@torch.no_grad()
def embed_captions(config: Config) -> torch.Tensor:
    """One caption for each class. Imagen takes rows of zeros for padding."""
    captions = [config.caption.replace("{}", name) for name in fashion_mnist.CLASSES]
    tokenizer = AutoTokenizer.from_pretrained(config.text_encoder)
    tokens = tokenizer(captions, padding=True, return_tensors="pt")
    states = T5EncoderModel.from_pretrained(config.text_encoder)(**tokens).last_hidden_state
    return states * tokens.attention_mask[..., None]


def make_cascade(config: Config, texts: torch.Tensor) -> Imagen:
    shared = dict(
        dim=config.dim,
        dim_mults=(1, 2),
        channels=1,
        attn_heads=2,
        layer_cross_attns=(False, True),
        max_text_len=texts.shape[1],
        text_embed_dim=texts.shape[2],
    )
    return Imagen(
        (
            Unet(**shared, layer_attns=(False, True)),
            Unet(**shared, layer_attns=False, use_linear_attn=True),
        ),
        image_sizes=(14, 28),
        channels=1,
        text_embed_dim=texts.shape[2],
        timesteps=config.sample_steps,
    )


def main(config: Config) -> None:
    world = gw.init()
    if config.batch_size % world.size:
        raise SystemExit(f'"batch_size" must be a multiple of the {world.size} ranks.')
    folder = Path(config.checkpoint_path).expanduser()
    with world.main_first():
        texts = embed_captions(config).to(world.device)
    train, test = (fashion_mnist.load(config.data, part) for part in ("train", "t10k"))

    torch.manual_seed(world.rank)  # Each rank draws its own noise. All start from rank 0's weights.
    imagen = make_cascade(config, texts).to(world.device)
    model = gw.replicate(
        imagen.unets[config.unet - 1],
        compression=None if config.compression == "exact" else config.compression,
        precision="fp16" if config.fp16 else None,
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=config.learning_rate)
    scaler = torch.amp.GradScaler(world.device.type, enabled=config.fp16)
    sampler = gw.Sampler(train)
    ema = gw.EMA(model, decay=0.995) if config.use_ema else None
    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "sampler": sampler}
    state |= {"ema": ema} if ema else {}

    first = config.unet  # Samples start from text alone if U-Net 1 is trained, or in training.
    if first == 2 and gw.load(folder / "unet1", {"model": imagen.unets[0]}, missing_ok=True):
        first = 1
    checkpoint = folder / f"unet{config.unet}"
    done = gw.load(checkpoint, state, missing_ok=True).get("step", 0)
    world.print(f"U-Net {config.unet}: starting after step {done}")

    def loss_fn(unet: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = (each.to(world.device) for each in batch)
        return imagen(images, unet=unet, text_embeds=texts[labels], unet_number=config.unet)

    def validate_and_sample(unet: nn.Module, step: int) -> None:
        torch.default_generator.manual_seed(0)
        torch.cuda.manual_seed(0)
        images, labels = test[: config.max_batch_size]
        print(f"step {step}: validation loss {loss_fn(unet.eval(), [images, labels]):.4f}")
        samples = imagen.sample(
            text_embeds=texts[labels],
            start_at_unet_number=first,
            stop_at_unet_number=config.unet,
            start_image_or_video=images.to(world.device) / 255,  # Only if first is 2.
            use_one_unet_in_gpu=False,
            use_tqdm=False,
        )
        save_image(samples, folder / f"unet{config.unet}-step{step}.png")
        unet.train()

    loader = DataLoader(train, config.batch_size // world.size, sampler=sampler)
    batches = chain.from_iterable(repeat(loader))
    for step in range(done + 1, config.steps + 1):
        loss = gw.accumulate(
            model, next(batches), loss_fn, max_batch_size=config.max_batch_size, scaler=scaler
        )
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if ema:
            ema.update()
        world.print(f"step {step}: loss {loss:.4f}")

        if step % config.checkpoint_every == 0 or step == config.steps:
            gw.save(checkpoint, {**state, "step": step})
            with ema.applied() if ema else nullcontext(), gw.unwrapped(model) as unet:
                if world.is_main:
                    gpus = [world.device] if world.device.type == "cuda" else []
                    with torch.no_grad(), torch.random.fork_rng(gpus):
                        validate_and_sample(unet, step)
            world.barrier()


if __name__ == "__main__":
    main(read_config(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__))
