import pytest

from gpunode.clouds import gpu_choice
from gpunode.clouds.errors import InvalidRequest, NoStock
from gpunode.models import cards, gpu_names, gpus

# Each card under the names of RunPod, Lambda, Hyperstack and Vast.ai, with the memory they tell.
SOLD = {
    "H100 SXM": ["NVIDIA H100 80GB HBM3", "H100 (80 GB SXM5)", "H100-80G-SXM5", "H100 SXM"],
    "H100 PCIe": ["NVIDIA H100 PCIe", "H100 (80 GB PCIe)", "H100-80G-PCIe-spot", "H100 PCIE"],
    "H100 PCIe NVLink": ["H100-80G-PCIe-NVLink"],
    "H100 NVL": ["NVIDIA H100 NVL", "H100 NVL"],
    "H200": ["NVIDIA H200", "H200-141G-SXM5", "H200"],
    "H200 NVL": ["NVIDIA H200 NVL"],
    "GH200": ["GH200 (96 GB)"],
    "B200": ["NVIDIA B200", "B200 (180 GB SXM6)", "B200-SXM"],
    "B300": ["NVIDIA B300 SXM6 AC", "B300-SXM"],
    "A100 SXM 80GB": ["NVIDIA A100-SXM4-80GB", "A100 (80 GB SXM4)", ("A100 SXM4", 80)],
    "A100 SXM 40GB": ["A100 (40 GB SXM4)", ("A100 SXM4", 40)],
    "A100 PCIe 80GB": ["NVIDIA A100 80GB PCIe", "A100-80G-PCIe", ("A100 PCIE", 80)],
    "A10": ["A10 (24 GB PCIe)", "A10"],
    "A40": ["NVIDIA A40"],
    "L4": ["NVIDIA L4"],
    "L40": ["NVIDIA L40", ("L40", 45)],
    "L40S": ["NVIDIA L40S", "L40S"],
    "RTX A4000": ["NVIDIA RTX A4000", "RTX-A4000"],
    "RTX A6000": ["NVIDIA RTX A6000", "A6000 (48 GB)", "RTX-A6000"],
    "RTX 6000 Ada": ["NVIDIA RTX 6000 Ada Generation", "RTX 6000Ada"],
    "RTX 4000 Ada": ["NVIDIA RTX 4000 Ada Generation"],
    "RTX 4000 SFF Ada": ["NVIDIA RTX 4000 SFF Ada Generation"],
    "Quadro RTX 6000": ["RTX 6000 (24 GB)", "Q RTX 6000"],
    "RTX PRO 6000 Server": [
        *("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX-PRO6000-SE", "RTX PRO 6000 S")
    ],
    "RTX PRO 6000 Workstation": ["NVIDIA RTX PRO 6000 Blackwell Workstation Edition"],
    "RTX PRO 6000 Max-Q": ["NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"],
    "RTX 4090": [("NVIDIA GeForce RTX 4090", 24)],
    "RTX 4090 48GB": [("RTX 4090", 48)],
    "RTX 4090 D": ["RTX 4090D"],
    "RTX 4080 Super": ["NVIDIA GeForce RTX 4080 SUPER", "RTX 4080S"],
    "RTX 4070 Ti Super": ["RTX 4070S Ti"],
    "RTX 3090": ["NVIDIA GeForce RTX 3090"],
    "RTX 3090 Ti": ["NVIDIA GeForce RTX 3090 Ti"],
    "V100 16GB": ["Tesla V100 (16 GB)"],
    "V100 SXM 32GB": ["Tesla V100-SXM2-32GB"],
}
NO_CARDS = [
    "NVIDIA RTX PRO 6000 Blackwell Server Edition MIG 1g.24gb",
    "NVIDIA A100-SXM4-80GB MIG 3g.40gb",
    "AMD Instinct MI300X OAM",
    "RTX 3060 laptop",
]
ALL = [
    (short, *(name if isinstance(name, tuple) else (name, 0)))
    for short, names in SOLD.items()
    for name in names
]


def test_every_clouds_name_for_a_card_has_one_short_name_that_finds_it_again():
    for short, name, memory in ALL:
        assert gpu_names.short_name(name, memory) == short
        assert gpu_names.matches(short, name, memory) and gpu_names.matches(name, name, memory)
    for model in cards.MODELS:
        assert gpu_names.read(model.name).model is model


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("L4", ["L4"]),
        ("l40", ["L40"]),
        ("A10 PCIe", ["A10"]),
        ("A40", ["A40"]),
        ("H100", ["H100 SXM", "H100 PCIe", "H100 PCIe NVLink", "H100 NVL"]),
        ("H100 80GB", ["H100 SXM", "H100 PCIe", "H100 PCIe NVLink"]),
        ("h100-sxm5", ["H100 SXM"]),
        ("NVIDIA H100 80GB HBM3", ["H100 SXM"]),
        ("H100 PCIe", ["H100 PCIe", "H100 PCIe NVLink"]),
        ("H200", ["H200", "H200 NVL"]),
        ("H200 SXM", ["H200"]),
        ("B200 192GB", ["B200"]),
        ("A100 80GB", ["A100 SXM 80GB", "A100 PCIe 80GB"]),
        ("a100sxm40gb", ["A100 SXM 40GB"]),
        ("4090", ["RTX 4090", "RTX 4090 48GB"]),
        ("RTX 3090", ["RTX 3090"]),
        ("RTX 6000", ["Quadro RTX 6000"]),
        ("RTX PRO 6000", [name for name in SOLD if "PRO" in name]),
        ("V100 SXM 32GB", ["V100 SXM 32GB"]),
        ("RTX 3060", []),
        ("MI300X", []),
        ("RTX", []),
    ],
)
def test_a_name_means_the_same_cards_on_every_cloud(written, meant):
    found = [entry for entry in ALL if gpu_names.matches(written, *entry[1:])]
    assert found == [entry for entry in ALL if entry[0] in meant]
    assert not any(gpu_names.matches(written, name, 24) for name in NO_CARDS)


def test_a_card_that_is_not_sold_is_told_from_a_typo():
    sold = {"NVIDIA L40S": 48, "NVIDIA X900": 300}
    assert gpu_choice.select(["L40", "L40S", "x900"], sold, "Cloud") == list(sold)
    with pytest.raises(NoStock, match="Cloud has no GPU L40 or A10; it has L40S, NVIDIA X900"):
        gpu_choice.select(["L40", "A10"], sold, "Cloud")
    for typo, advice in {"H10O": "did you mean .*H100", "Voodoo": "use one of: L40S"}.items():
        with pytest.raises(InvalidRequest, match=f"no GPU {typo}; {advice}") as caught:
            gpu_choice.select(["L40S", typo], sold, "Cloud")
        assert not isinstance(caught.value, NoStock)


@pytest.mark.parametrize(
    ("name", "told", "facts"),
    [
        ("A10 (24 GB PCIe)", 0, (23028, "8.6")),
        ("A100 (40 GB SXM4)", 0, (40960, "8.0")),
        ("A100 SXM4", 40, (40960, "8.0")),
        ("NVIDIA H100 NVL", 94, (95830, "9.0")),
        ("GH200 (96 GB)", 0, (97871, "9.0")),
        ("NVIDIA X900", 100, (95232, "")),
    ],
)
def test_a_name_gives_memory_and_capability(name, told, facts):
    assert gpus.by_name(name, 1, told)[2:] == pytest.approx(facts)


def test_an_operators_label_may_hold_more_than_the_name():
    labels = {
        "passthrough-a100-40": 40960,
        "gpu_H100x8": 81559,
        "vgpu-a100-20g": 20480,
        "nvidia-a2": 15356,
        "A2": 15356,
        "zone-a2-accel": None,
    }
    found = {label: (one := gpus.in_label(label, 1)) and one.memory_mib for label in labels}
    assert found == labels


def test_a_name_without_a_size_may_get_the_largest():
    names = ("H100", "H100 SXM", "RTX 4090", "RTX 4090 24GB", "X900")
    found = [(card := gpus.largest_meant_by(name, 1)) and card.memory_mib for name in names]
    assert found == [95830, 81559, 49140, 24564, None]
