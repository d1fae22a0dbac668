"""Lists the NVIDIA cards that clouds sell, each with its memory and compute capability."""

from typing import NamedTuple


class Model(NamedTuple):
    """Describes a model of card, which may come in several sizes and forms."""

    name: str
    capability: str
    sizes: dict[int, int]  # the MiB that it reports by the GB that it is sold with, the usual first
    form: str = "PCIe"  # where its name tells none; empty if it could be any


def _as_sold(*sizes: int) -> dict[int, int]:
    return {size: size * 1024 for size in sizes}


MODELS = [
    Model("B300", "10.3", {288: 275040, 270: 275040}, "SXM"),
    Model("B200", "10.0", {180: 183359, 192: 183359}, "SXM"),
    Model("GH200", "9.0", {96: 97871, 144: 146831}, ""),
    Model("H200", "9.0", {141: 143771}, "SXM"),
    Model("H100", "9.0", {80: 81559, 94: 95830}, ""),
    Model("L40S", "8.9", {48: 46068}),
    Model("L40", "8.9", {48: 46068}),
    Model("L4", "8.9", {24: 23034}),
    Model("A100", "8.0", _as_sold(80, 40), ""),
    Model("A800", "8.0", _as_sold(80, 40), ""),
    Model("A30", "8.0", _as_sold(24)),
    Model("A40", "8.6", {48: 46068}),
    Model("A16", "8.6", {16: 15356}),
    Model("A10", "8.6", {24: 23028}),
    Model("A10G", "8.6", {24: 23028}),
    Model("A2", "8.6", {16: 15356}),
    Model("T4", "7.5", {16: 15360}),
    Model("V100", "7.0", _as_sold(32, 16), ""),
    Model("V100S", "7.0", _as_sold(32)),
    Model("P40", "6.1", {24: 23040}),
    Model("P100", "6.0", _as_sold(16, 12), ""),
    Model("RTX PRO 6000", "12.0", {96: 97887}),
    Model("RTX PRO 5000", "12.0", {48: 48935, 72: 73415}),
    Model("RTX PRO 4500", "12.0", {32: 32623}),
    Model("RTX PRO 4000", "12.0", {24: 24467}),
    Model("RTX 6000 Ada", "8.9", {48: 49140}),
    Model("RTX 5880 Ada", "8.9", {48: 49140}),
    Model("RTX 5000 Ada", "8.9", {32: 32760}),
    Model("RTX 4500 Ada", "8.9", {24: 24570}),
    Model("RTX 4000 Ada", "8.9", {20: 20475}),
    Model("RTX 4000 SFF Ada", "8.9", {20: 20475}),
    Model("RTX 2000 Ada", "8.9", {16: 16380}),
    Model("RTX A6000", "8.6", {48: 49140}),
    Model("RTX A5000", "8.6", {24: 24564}),
    Model("RTX A4500", "8.6", {20: 20470}),
    Model("RTX A4000", "8.6", {16: 16376}),
    Model("RTX A2000", "8.6", {6: 6138, 12: 12282}),
    Model("Quadro RTX 8000", "7.5", {48: 46080}),
    Model("Quadro RTX 6000", "7.5", {24: 23040}),
    Model("RTX 5090", "12.0", {32: 32607}),
    Model("RTX 5080", "12.0", {16: 16303}),
    Model("RTX 5070 Ti", "12.0", {16: 16303}),
    Model("RTX 5070", "12.0", {12: 12227}),
    Model("RTX 5060 Ti", "12.0", {8: 8151, 16: 16311}),
    Model("RTX 5060", "12.0", {8: 8151}),
    Model("RTX 4090", "8.9", {24: 24564, 48: 49140}),
    Model("RTX 4090 D", "8.9", {24: 24564, 48: 49140}),
    Model("RTX 4080 Super", "8.9", {16: 16376}),
    Model("RTX 4080", "8.9", {16: 16376}),
    Model("RTX 4070 Ti Super", "8.9", {16: 16376}),
    Model("RTX 4070 Ti", "8.9", {12: 12282}),
    Model("RTX 4070 Super", "8.9", {12: 12282}),
    Model("RTX 4070", "8.9", {12: 12282}),
    Model("RTX 4060 Ti", "8.9", {8: 8188, 16: 16380}),
    Model("RTX 4060", "8.9", {8: 8188}),
    Model("RTX 3090 Ti", "8.6", {24: 24564}),
    Model("RTX 3090", "8.6", _as_sold(24)),
    Model("RTX 3080 Ti", "8.6", _as_sold(12)),
    Model("RTX 3080", "8.6", _as_sold(10, 12)),
    Model("RTX 3070 Ti", "8.6", _as_sold(8)),
    Model("RTX 3070", "8.6", _as_sold(8)),
    Model("RTX 3060 Ti", "8.6", _as_sold(8)),
    Model("RTX 3060", "8.6", _as_sold(12, 8)),
    Model("RTX 2080 Ti", "7.5", _as_sold(11)),
    Model("GTX 1080 Ti", "6.1", _as_sold(11)),
    Model("GTX 1080", "6.1", _as_sold(8)),
]
