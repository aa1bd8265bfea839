"""Random weights in the published layouts of EarthShift's encoders. Nothing here uses our loaders.

Each function returns the file's content, and a reference function that uses the makers' library.
That maps z-scores of 224 px (CROMA 120, Clay 256) in the network's bands to (B, patches, width).
"""

import timm
import torch
from timm.models.vision_transformer import checkpoint_filter_fn
from torch.nn import functional

from tests.support.checkpoints import jittered, optimizer_state

RGB_WAVELENGTHS = [0.665, 0.56, 0.49]
IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def output_of(module, run):
    outputs = []
    with module.register_forward_hook(lambda *call: outputs.append(call[-1])):
        run()
    return outputs[0]


def dofa():
    from torchgeo.models import dofa_base_patch16_224

    network = dofa_base_patch16_224().eval()
    state = {n: t for n, t in jittered(network).items() if not n.startswith(("fc_norm", "head"))}

    def tokens(z):
        return output_of(network.blocks[-1], lambda: network(z, RGB_WAVELENGTHS))[:, 1:]

    return state, tokens


def croma():
    from torchgeo.models import croma_base

    network = croma_base(modalities=["optical"]).eval()
    state = {name: jittered(part) for name, part in network.named_children()}
    for unused in ("s1_encoder", "s1_GAP_FFN", "joint_encoder"):
        state[unused] = {"0.bias": torch.ones(3)}
    return state, lambda z: network(x_optical=((z + 2) / 4).clip(0, 1))["optical_encodings"]


def clay():
    from terratorch.models.backbones.clay_v1.embedder import Embedder

    torch.set_float32_matmul_precision("highest")
    network = Embedder().eval()
    state = prefixed("model.encoder.", jittered(network.clay_encoder))
    state |= {"model.decoder.mask_patch": torch.ones(3), "model.teacher.cls_token": torch.ones(3)}
    state["model.proj.weight"] = torch.ones(3)
    of_lightning = {
        "epoch": 20,
        "pytorch-lightning_version": "2.2.0",
        "hyper_parameters": {"patch_size": 8, "metadata_path": "configs/metadata.yaml"},
        "optimizer_states": [optimizer_state()],
        "lr_schedulers": [{"T_0": 1000, "base_lrs": [1e-5]}],
        "callbacks": {
            "ModelCheckpoint{'monitor': 'val/loss'}": {"best_model_score": torch.ones(())}
        },
        "loops": {"fit_loop": {"epoch_progress": {"total": {"completed": 20}}}},
    }

    def tokens(z):
        cube = network.datacuber(z, waves=torch.tensor(RGB_WAVELENGTHS), gsd=10)
        return network.clay_encoder(cube)[-1][:, 1:]

    return {"state_dict": state, **of_lightning}, tokens


def prithvi():
    from terratorch.registry import BACKBONE_REGISTRY

    torch.set_float32_matmul_precision("highest")
    network = BACKBONE_REGISTRY.build("prithvi_eo_v2_300", pretrained=False, num_frames=1).eval()
    state = jittered(network) | {"pos_embed": torch.zeros(1, 4 * 196 + 1, network.embed_dim)}
    state = prefixed("encoder.", state) | {"decoder.mask_token": torch.ones(3)}
    return state, lambda z: network(z)[-1][:, 1:]


def terrafm(sensor="s2_l1c"):
    network = timm.create_model("vit_base_patch16_224", num_classes=0).eval()
    network.patch_embed = torch.nn.Identity()
    inner = 3 * network.embed_dim
    shapes = {"projection.proj1.weight": (inner, inner)}
    layers = {"norm_input": (inner,), "proj2": (inner, inner), "proj3": (inner // 3, inner)}
    layers = prefixed("projection.", layers)
    for stem_name, bands in (("s1", 2), ("s2_l1c", 12), ("s2_l2a", 12)):
        layers[f"conv2d_{stem_name}"], shapes[f"{stem_name}_embed"] = (
            (inner, bands, 16, 16),
            (1, inner),
        )
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    stem = {name: 0.05 * torch.randn(shape) for name, shape in shapes.items()}

    def layer(name):
        return stem[f"{name}.weight"], stem.get(f"{name}.bias")

    def tokens(z):
        x = functional.conv2d((z + 2) / 4, *layer(f"conv2d_{sensor}"), stride=16)
        x = functional.linear(x.flatten(2).mT + stem[f"{sensor}_embed"], *layer("projection.proj1"))
        x = functional.layer_norm(x, (inner,), *layer("projection.norm_input"))
        for name in ("proj2", "proj3"):
            x = functional.linear(x, *layer(f"projection.{name}"))
        return network.forward_features(x)[:, 1:]

    return jittered(network) | prefixed("patch_embed.", stem), tokens


def clip():
    network = timm.create_model("vit_base_patch16_clip_quickgelu_224", num_classes=512).eval()
    width = network.embed_dim
    shapes = {"class_embedding": (width,), "positional_embedding": (197, width)}
    shapes |= {"proj": (width, 512), "conv1.weight": (width, 3, 16, 16)}
    layers = {"ln_pre.": (width,), "ln_post.": (width,)}
    block = {"ln_1.": (width,), "ln_2.": (width,), "attn.in_proj_": (3 * width, width)}
    block |= {"attn.out_proj.": (width, width), "mlp.c_fc.": (4 * width, width)}
    block |= {"mlp.c_proj.": (width, 4 * width)}
    for number in range(len(network.blocks)):
        layers |= prefixed(f"transformer.resblocks.{number}.", block)
    for name, shape in layers.items():
        shapes |= {f"{name}weight": shape, f"{name}bias": shape[:1]}
    state = {f"visual.{name}": 0.2 * torch.randn(shape) for name, shape in shapes.items()}
    state |= {"positional_embedding": torch.ones(77, 8), "logit_scale": torch.ones(())}
    network.load_state_dict(checkpoint_filter_fn(state, network))
    return state, lambda z: network.forward_features(z)[:, 1:]


def resnet50():
    from torchvision.models import resnet50

    network = resnet50().eval()
    return jittered(network), lambda z: output_of(network.layer4, lambda: network(z)).flatten(2).mT


def vit_b(publisher="google"):
    from torchvision.models import vit_b_16

    network = vit_b_16().eval()
    state = jittered(network)

    def tokens(image):
        return output_of(network.encoder, lambda: network(image))[:, 1:]

    if publisher == "torchvision":
        older = (n.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2") for n in state)
        return dict(zip(older, state.values(), strict=True)), tokens
    for module in network.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.eps = 1e-12
    return as_transformers(state), lambda z: tokens((z * IMAGENET[1] + IMAGENET[0] - 0.5) / 0.5)


def as_transformers(torchvision_state):
    state = {}
    for name, tensor in torchvision_state.items():
        for old, new in (
            ("class_token", "vit.embeddings.cls_token"),
            ("conv_proj", "vit.embeddings.patch_embeddings.projection"),
            ("encoder.pos_embedding", "vit.embeddings.position_embeddings"),
            ("encoder.layers.encoder_layer_", "vit.encoder.layer."),
            ("encoder.ln", "vit.layernorm"),
            ("ln_1", "layernorm_before"),
            ("ln_2", "layernorm_after"),
            ("self_attention.out_proj", "attention.output.dense"),
            ("mlp.0", "intermediate.dense"),
            ("mlp.3", "output.dense"),
            ("heads.head", "classifier"),
        ):
            name = name.replace(old, new)
        if "in_proj_" not in name:
            state[name] = tensor
            continue
        for part, third in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
            part_name = name.replace("self_attention.in_proj_", f"attention.attention.{part}.")
            state[part_name] = third.clone()
    return state
