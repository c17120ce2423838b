"""Quantized safetensors, and the values that an outside decoder reads from them."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter, FP8BlockDequantizer
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Method:
    config: dict[str, Any]
    # From a module's name and matrix, its tensors and what they decode to.
    encode: Callable[[str, torch.Tensor], tuple[Tensors, torch.Tensor]]
    file: str = "config.json"


def extremes(weight: torch.Tensor, rows: int, cols: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Of each tile. The last ones may be ragged."""
    pool = torch.nn.MaxPool2d((rows, cols), ceil_mode=True)
    return -pool(-weight[None].float())[0], pool(weight[None].float())[0]


def compress(scheme: QuantizationScheme, weight: torch.Tensor) -> Tensors:
    args = scheme.weights
    rows, cols = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "block": args.block_structure,
    }.get(args.strategy, (1, args.group_size))
    low, high = (limit.to(weight.dtype) for limit in extremes(weight, rows, cols))
    if args.strategy == "tensor":
        low, high = low[0], high[0]
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(low.min(), high.max())
    scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    state |= {"weight_scale": scale, "weight_zero_point": zero}
    return dict(BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme))


def decompress(scheme: QuantizationScheme, tensors: Tensors) -> torch.Tensor:
    """In float32, where the package by itself would round to bfloat16."""
    scale = tensors["weight_scale"]
    if scheme.format == "nvfp4-pack-quantized":
        rows, half = tensors["weight_packed"].shape
        codes = unpack_fp4_from_uint8(tensors["weight_packed"], rows, 2 * half, torch.float32)
        return codes * scale.float().repeat_interleave(16, 1) / tensors["weight_global_scale"]
    if scale.is_floating_point():
        tensors = tensors | {"weight_scale": scale.float()}
    decoder = BaseCompressor.get_value_from_registry(scheme.format)
    return decoder.decompress(tensors, scheme)["weight"].float()


def scheme_of(preset: str, targets: str = "Linear", **weights: Any) -> QuantizationScheme:
    scheme = preset_name_to_scheme(preset, [targets])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | weights)
    scheme.format = infer_module_format(torch.nn.Linear, scheme).value
    return scheme


def compressed(usual: QuantizationScheme, **by_part_of_name: QuantizationScheme) -> Method:
    def encode(name: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        scheme = next((own for part, own in by_part_of_name.items() if part in name), usual)
        tensors = compress(scheme, weight)
        return tensors, decompress(scheme, tensors)

    config = QuantizationConfig(
        config_groups={"usual": usual, **by_part_of_name},
        format="mixed-precision" if by_part_of_name else usual.format,
        quantization_status="compressed",
        ignore=["lm_head"],
    )
    return Method(config.model_dump(mode="json"), encode)


def fp8_blocks(_: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    own = compress(scheme_of("FP8_BLOCK"), weight.float())
    tensors = {"weight": own["weight"], "weight_scale_inv": own["weight_scale"]}
    decoder = FP8BlockDequantizer(dtype=torch.float32)
    return tensors, decoder.process({f"m.{k}": v for k, v in tensors.items()})["m.weight"]


def modelopt(name: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    """NVFP4 in the MLPs, and FP8 elsewhere."""
    scheme = scheme_of("NVFP4" if "mlp" in name else "FP8")
    own = compress(scheme, weight.float())
    tensors = {"weight_scale": own["weight_scale"], "input_scale": torch.tensor(1.0)}
    if "mlp" in name:
        tensors |= {
            "weight": own["weight_packed"],
            "weight_scale_2": 1 / own["weight_global_scale"][0],
        }
    else:
        tensors |= {"weight": own["weight"], "weight_scale": own["weight_scale"][0]}
    return tensors, decompress(scheme, own)


def round_in_groups(weight: torch.Tensor, bits: int, groups: torch.Tensor) -> list[torch.Tensor]:
    """Codes [inputs, outputs], and zeros and scales [groups, outputs]."""
    columns, top = weight.float().T, 2**bits - 1
    members = [columns[groups == g] for g in range(int(groups.max()) + 1)]
    low, high = (torch.stack([f(part, 0) for part in members]) for f in (torch.amin, torch.amax))
    scales = ((high - low) / top).half()
    zeros = (-low / scales).round().clamp(0, top)
    return [(columns / scales[groups] + zeros[groups]).round().clamp(0, top), zeros, scales]


def pack(codes: torch.Tensor, bits: int, axis: int) -> torch.Tensor:
    return pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits, packed_dim=axis)


def awq(size: int) -> Method:
    def encode(_: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        codes, zeros, scales = round_in_groups(weight, 4, torch.arange(weight.shape[1]) // size)
        order = torch.arange(len(weight)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        tensors = {"qweight": pack(codes[:, order], 4, 1), "qzeros": pack(zeros[:, order], 4, 1)}
        tensors["scales"] = scales
        converted = AutoAWQConverter(group_size=size).process(
            {f"m.{key}": value for key, value in tensors.items()}
        )
        own = {key.removeprefix("m."): value for key, value in converted.items()}
        return tensors, decompress(scheme_of("W4A16_ASYM", group_size=size), own)

    return Method({"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM"}, encode)


def gptq(
    bits: int, size: int, layout: str = "gptq", seed_of: Callable[[str], int] | None = None
) -> Method:
    """With `seed_of`, which says which matrices share an order, it has desc_act."""

    def encode(name: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        inputs = weight.shape[1]
        groups = torch.arange(inputs) // (size if size > 0 else inputs)
        if seed_of:
            generator = torch.Generator().manual_seed(seed_of(name))
            groups = groups[torch.randperm(inputs, generator=generator)]
        codes, zeros, scales = round_in_groups(weight, bits, groups)
        # GPTQModel makes v1 by subtracting from whole words.
        bias = pack(torch.full_like(zeros, int(layout == "gptq")), bits, 1)
        tensors = {
            "qweight": pack(codes, bits, 0),
            "qzeros": pack(zeros, bits, 1) - bias,
            "scales": scales,
            "g_idx": groups.int(),
        }
        return tensors, ((codes - zeros[groups]) * scales[groups].float()).T

    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": False}
    return Method(config | {"desc_act": bool(seed_of), "checkpoint_format": layout}, encode)


def by_input(name: str) -> int:
    """Matrices that read the same value agree, as do a layer's experts but for their last ones."""
    return sum(name.encode()) if "down_proj" in name else len(name) * ("o_proj" in name)


def with_group_indices(_: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    """As older versions of compressed-tensors wrote `actorder: group`."""
    scheme = scheme_of("W4A16", group_size=32)
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(1))
    back = order.argsort()
    tensors = compress(scheme, weight[:, order])
    decoded = decompress(scheme, tensors)[:, back]
    codes = (decoded / tensors["weight_scale"].float()[:, back // 32]).round()
    extra = {"weight_packed": pack(codes + 8, 4, 1), "weight_g_idx": (back // 32).int()}
    return tensors | extra, decoded


MODELOPT_LAYERS = {"mlp": {"quant_algo": "NVFP4", "group_size": 16}, "rest": {"quant_algo": "FP8"}}
METHODS = {
    "fp8_tensor": compressed(scheme_of("FP8")),
    "fp8_channel": compressed(scheme_of("FP8_DYNAMIC")),
    "fp8_block": compressed(scheme_of("FP8_BLOCK")),
    "fp8_scale_inv": Method({"quant_method": "fp8", "weight_block_size": [128, 128]}, fp8_blocks),
    "mxfp8": compressed(scheme_of("MXFP8")),
    "nvfp4": compressed(scheme_of("NVFP4A16")),
    "mxfp4": compressed(scheme_of("MXFP4A16")),
    "modelopt": Method(
        {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": MODELOPT_LAYERS}},
        modelopt,
        "hf_quant_config.json",
    ),
    "w4": compressed(scheme_of("W4A16", group_size=64)),
    "w4_zeros": compressed(scheme_of("W4A16_ASYM", group_size=32)),
    "w4_g16": compressed(scheme_of("W4A16", group_size=16)),
    "w4_actorder": Method(compressed(scheme_of("W4A16", group_size=32)).config, with_group_indices),
    "w8": compressed(scheme_of("W8A16", strategy="channel", group_size=None)),
    "w8a8_zeros": compressed(scheme_of("W8A8", symmetric=False, zp_dtype=torch.int8)),
    # The first two have tensors of the same shapes for matrices of different widths.
    "mixed": compressed(
        scheme_of("W4A16", group_size=64),
        down_proj=scheme_of("W8A16", "re:.*down_proj", strategy="group", group_size=32),
        k_proj=scheme_of("FP8_DYNAMIC", "re:.*k_proj"),
        o_proj=scheme_of("NVFP4A16", "re:.*o_proj"),
    ),
    "awq": awq(32),
    "gptq": gptq(4, 128),
    "gptq_v2_8bit": gptq(8, 64, "gptq_v2"),
    "gptq_channel": gptq(4, -1),
    "gptq_desc_act": gptq(4, 32, seed_of=by_input),
}


def quantize_folder(source: Path, target: Path, method: Method, skipped: str = "v_proj") -> Tensors:
    """Copies a model with its layers' matrices quantized, but for routers and those `skipped`.
    Returns all its tensors, decoded."""
    shutil.copytree(source, target)
    stored: Tensors = {}
    decoded = load_file(source / "model.safetensors")
    for name, weight in dict(decoded).items():
        module = name.removesuffix(".weight")
        if weight.dim() != 2 or "proj" not in name or skipped in name:
            stored[name] = weight
            continue
        tensors, decoded[name] = method.encode(module, weight)
        stored |= {f"{module}.{key}": value.contiguous() for key, value in tensors.items()}
    save_file(stored, target / "model.safetensors", metadata={"format": "pt"})
    config = method.config
    if method.file == "config.json":
        config = json.loads((source / "config.json").read_text()) | {"quantization_config": config}
    (target / method.file).write_text(json.dumps(config))
    return {name: tensor.float().contiguous() for name, tensor in decoded.items()}
