"""Time hybrid beside PyTorch eager on one device, at batch 1, and check that they agree.

    python beside_pytorch.py [minilm] [ocr-detect] [llm-step] [--device cuda] [--calls 200]

It needs torch, transformers and onnxscript, and no download: each architecture gets random weights, and
is exported from the very module that is timed. Inputs and outputs stay on the device, every call is waited
for, and neither side uses TF32. `repeated` is the median for one size, which hybrid replays as a CUDA graph.
`unseen` is the median over sizes that each come once, as in generating text. The target is 2.
"""

import argparse
import logging
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from export_smollm import LAYERS, Step, export
from torch import nn
from torch.nn import functional
from transformers import BertConfig, BertModel, LlamaConfig, LlamaForCausalLM

import hybrid

TARGET, TOLERANCE = 2.0, 1e-3


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {
            "hidden_size": 384,
            "num_hidden_layers": 6,
            "num_attention_heads": 12,
            "intermediate_size": 1536,
        }
        self.bert = BertModel(BertConfig(**sizes), add_pooling_layer=False)

    def forward(self, ids, mask):
        return (self.bert(ids, attention_mask=mask).last_hidden_state,)


def minilm(path):
    def request(length):
        return torch.randint(1000, 20000, (1, length)), torch.ones(1, length, dtype=torch.long)

    module, axes = Encoder().eval(), {1: "length"}
    torch.onnx.export(module, request(16), path, dynamic_shapes=(axes, axes), verbose=False)
    return module, request, range(48, 7, -1)


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.bias = nn.Parameter(1.5 + torch.rand(1) / 2), nn.Parameter(torch.rand(1) / 10)

    def forward(self, x):
        return self.scale * x + self.bias


class Excite(nn.Module):
    def __init__(self, channels, *, residual=False):
        super().__init__()
        down, up = nn.Conv2d(channels, channels // 4, 1), nn.Conv2d(channels // 4, channels, 1)
        self.gate, self.residual = nn.Sequential(down, nn.ReLU(), up, nn.Hardsigmoid()), residual

    def forward(self, x):
        gated = x * self.gate(x.mean((2, 3), keepdim=True))
        return x + gated if self.residual else gated


def separable(channels, filters, size, stride=1, excites=False):
    def unit(convolution):
        return [convolution, Affine(), *([nn.Hardswish(), Affine()] if convolution.stride == (1, 1) else [])]

    depthwise = nn.Conv2d(channels, channels, size, stride, size // 2, groups=channels)
    return nn.Sequential(
        *unit(depthwise), *[Excite(channels)] * excites, *unit(nn.Conv2d(channels, filters, 1))
    )


class Detector(nn.Module):
    """The layers of PP-OCRv4's text detector, as its ONNX file has them."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), separable(16, 32, 3)
        )
        stages = (
            [(32, 48, 3, 2), (48, 48, 3)],
            [(48, 96, 3, 2), (96, 96, 3)],
            [(96, 192, 3, 2), *[(192, 192, 5)] * 4],
            [(192, 384, 5, 2, True), (384, 384, 5, 1, True), *[(384, 384, 5)] * 2],
        )
        self.stages = nn.ModuleList(nn.Sequential(*(separable(*each) for each in stage)) for stage in stages)
        self.laterals = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(wide, narrow, 1), nn.Conv2d(narrow, 96, 1, bias=False), Excite(96, residual=True)
            )
            for wide, narrow in ((48, 12), (96, 18), (192, 42), (384, 360))
        )
        self.smoothers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(96, 24, 3, padding=1, bias=False), Excite(24, residual=True))
            for _ in stages
        )
        self.head = nn.Sequential(
            *(nn.Conv2d(96, 24, 3, padding=1, bias=False), nn.BatchNorm2d(24), nn.ReLU()),
            *(nn.ConvTranspose2d(24, 24, 2, 2), nn.BatchNorm2d(24), nn.ReLU()),
            *(nn.ConvTranspose2d(24, 1, 2, 2), nn.Sigmoid()),
        )

    def forward(self, x):
        x, levels = self.stem(x), []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            levels.append(lateral(x := stage(x)))
        for k in (2, 1, 0):
            levels[k] = levels[k] + functional.interpolate(levels[k + 1], scale_factor=2)
        smooth = [smoother(level) for smoother, level in zip(self.smoothers, levels, strict=True)]
        wide = [functional.interpolate(smooth[k], scale_factor=2**k) for k in (3, 2, 1)]
        return (self.head(torch.cat([*wide, smooth[0]], 1)),)


def ocr_detect(path):
    def request(size):
        return (torch.randn(1, 3, 32 * size[0], 32 * size[1]),)

    module, (rows, columns) = (
        Detector().eval(),
        (torch.export.Dim(name, min=2) for name in ("rows", "columns")),
    )
    axes = {2: 32 * rows, 3: 32 * columns}
    torch.onnx.export(module, request((4, 5)), path, dynamic_shapes=(axes,), verbose=False)
    return module, request, [(height, width) for height in (20, 18, 16, 14) for width in (20, 18, 16, 14)]


def llm_step(path):
    def request(past):
        cache = [torch.randn(1, 3, past, 64) / 2 for _ in range(2 * LAYERS)]
        return torch.randint(100, 40000, (1, 1)), torch.tensor([[past]]), cache

    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    config = LlamaConfig(
        **sizes,
        vocab_size=49152,
        num_hidden_layers=LAYERS,
        tie_word_embeddings=True,
        attn_implementation="eager",
    )
    module = Step(LlamaForCausalLM(config)).eval()
    export(module, path)
    module.lm.set_attn_implementation("sdpa")  # which is what PyTorch's users get
    return module, request, range(256, 215, -1)


MODELS = {"minilm": minilm, "ocr-detect": ocr_detect, "llm-step": llm_step}


def medians(run, requests, calls, device):
    """In milliseconds. The first request is the largest, so the others need no more memory."""

    def timed(request):
        start = time.perf_counter()
        run(request)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return 1e3 * (time.perf_counter() - start)

    repeated = [timed(requests[0]) for _ in range(3 + calls)][3:]
    return statistics.median(repeated), statistics.median(map(timed, requests[1:]))


def compare(name, device, calls):
    """Prints a row. Gives whether the two agree."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        module, make, sizes = MODELS[name](path := Path(folder) / "model.onnx")
        model = hybrid.load(path, device=str(device))
    network, module = hybrid.load(model, device_outputs=list(model.outputs)), module.to(device)

    def placed(item):
        return list(map(placed, item)) if isinstance(item, list | tuple) else item.to(device)

    def ours(request):
        flat = [tensor for item in request for tensor in (item if isinstance(item, list) else [item])]
        return network.run_sync(dict(zip(network.model.arguments, flat, strict=True)))

    requests = [placed(make(size)) for size in sizes]
    with torch.no_grad():
        theirs = medians(lambda request: module(*request), requests, calls, device)
        mine = medians(ours, requests, calls, device)
        errors = [
            (torch.from_dlpack(got) - want).abs().max() / want.abs().max()
            for request in (requests[0], requests[-1])
            for got, want in zip(ours(request).values(), module(*request), strict=True)
        ]
    error = torch.stack(errors).max().item()
    for label, a, b in zip(("repeated", "unseen"), theirs, mine, strict=True):
        verdict = (
            "WRONG"
            if not error <= TOLERANCE
            else "meets the target"
            if a / b >= TARGET
            else "below the target"
        )
        print(f"{name:12}{label:10}{a:12.3f}{b:12.3f}{a / b:10.2f}{error:10.1e}  {verdict}", flush=True)
    return error <= TOLERANCE


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--calls", type=int, default=200)
    args = parser.parse_args()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="torch|copyreg")  # the exporter's
    torch.backends.cudnn.allow_tf32 = False
    hardware = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else "the CPU"
    print(f"On {hardware}, with PyTorch {torch.__version__}")
    print(f"{'model':12}{'sizes':10}{'PyTorch ms':>12}{'hybrid ms':>12}{'speed-up':>10}{'error':>10}")
    agree = [compare(name, args.device, args.calls) for name in args.models or MODELS]
    sys.exit(not all(agree))


if __name__ == "__main__":
    main()
