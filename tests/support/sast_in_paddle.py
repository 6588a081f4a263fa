"""A second SAST, in Paddle and under PaddleOCR's names, to write and read real files and to check the outputs."""

import paddle
from paddle import nn
from paddle.nn import functional


class Conv(nn.Layer):
    def __init__(self, name, inputs, outputs, kernel=1, stride=1, act=None):
        super().__init__()
        trunk, doubles = name.startswith(("conv", "res")), kernel == 4
        kind, norm = nn.Conv2DTranspose if doubles else nn.Conv2D, "bn" + (name[3:] if trunk else f"_{name}")
        conv = kind(inputs, outputs, kernel, stride, (kernel - 1) // 2, weight_attr=f"{name}_weights", bias_attr=False)
        self.add_sublayer("_conv" if trunk else "deconv" if doubles else "conv", conv)
        names = {"param_attr": "scale", "bias_attr": "offset"}
        names |= {"moving_mean_name": "mean", "moving_variance_name": "variance"}
        names = {key: f"{norm}_{end}" for key, end in names.items()}
        self.add_sublayer("_batch_norm" if trunk else "bn", nn.BatchNorm(outputs, act, **names))

    def forward(self, x):
        conv, norm = self.children()
        return norm(conv(x))


def attend(query, key, value, axes):
    weights = paddle.einsum(f"nc{axes.replace('*', 'i')},nc{axes.replace('*', 'j')}->naij", query, key)
    weights = functional.softmax(weights / query.shape[1] ** 0.5)
    return paddle.einsum(f"naij,nc{axes.replace('*', 'j')}->nc{axes.replace('*', 'i')}", weights, value)


class SAST(nn.Layer):
    def __init__(self, c=lambda channels: channels, depths=(3, 4, 6, 3, 3)):
        super().__init__()
        self.depths, sizes = depths, [3, c(64)]
        stem = {"conv1_1": (3, c(32), 3, 2), "conv1_2": (c(32), c(32), 3, 1), "conv1_3": (c(32), c(64), 3, 1)}
        backbone = {name: Conv(name, *shape, "relu") for name, shape in stem.items()}
        for stage, inner in enumerate(map(c, (64, 128, 256, 512, 512))):
            for at in range(depths[stage]):
                name = f"res{stage + 2}{'abcdef'[at]}_branch"
                backbone[f"bb_{stage}_{at}"] = nn.LayerDict(
                    {
                        "conv0": Conv(f"{name}2a", 4 * inner if at else sizes[-1], inner, act="relu"),
                        "conv1": Conv(f"{name}2b", inner, inner, 3, 2 if stage and not at else 1, "relu"),
                        "conv2": Conv(f"{name}2c", inner, 4 * inner),
                    }
                    | ({} if at else {"short": Conv(f"{name}1", sizes[-1], 4 * inner)})
                )
            sizes.append(4 * inner)
        self.backbone = nn.LayerDict(backbone)

        def pair(name, size, *last):
            return nn.Sequential(Conv(f"{name}_1", size, size, 3, 1, "relu"), Conv(f"{name}_2", size, *last))

        wide, d, u = c(128), list(map(c, (32, 64, 128))), list(map(c, (256, 256, 192, 192, 128)))
        down = {f"h{at}_conv": Conv(f"fpn_down_h{at}", sizes[at], d[at], 3) for at in range(3)}
        down |= {"g0_conv": Conv("fpn_down_g0", d[0], d[1], 3, 2), "g1_conv": pair("fpn_down_g1", d[1], wide, 3, 2)}
        down |= {"g2_conv": pair("fpn_down_fusion", wide, wide)}
        up = {f"h{at}_conv": Conv(f"fpn_up_h{at}", sizes[-1 - at], u[at]) for at in range(5)}
        up |= {"g0_conv": Conv("fpn_up_g0", u[0], u[1], 4, 2)}
        up |= {f"g{at}_conv": pair(f"fpn_up_g{at}", u[at], u[at + 1], 4, 2) for at in (1, 2, 3)}
        up |= {"g4_conv": pair("fpn_up_fusion", wide, wide)}
        cross = {f"{name}_conv": Conv(f"f_{name}", wide, wide, act="relu") for name in ("theta", "phi", "g")}
        cross |= {f"{name}_conv": Conv(name, wide, wide) for name in ("fh_weight", "fh_sc", "fv_weight", "fv_sc")}
        cross |= {"f_attn_conv": Conv("f_attn", 2 * wide, wide, act="relu")}
        parts = {"FPN_Down_Fusion": down, "FPN_Up_Fusion": up, "cross_attention": cross}
        self.neck = nn.LayerDict({name: nn.LayerDict(part) for name, part in parts.items()})

        def heads(**outputs):
            shapes = [(wide, c(64), 1, 1, "relu"), (c(64), c(64), 3, 1, "relu"), (c(64), wide, 1, 1, "relu")]
            return nn.LayerDict(
                {
                    f"{name}_conv": nn.Sequential(
                        *(Conv(f"f_{name}{at}", *shape) for at, shape in enumerate([*shapes, (wide, count, 3)], 1))
                    )
                    for name, count in outputs.items()
                }
            )

        self.head = nn.LayerDict({"head1": heads(score=1, border=4), "head2": heads(tvo=8, tco=2)})

    def forward(self, image):
        layers, relu = self.backbone, functional.relu
        levels = [image, layers["conv1_3"](layers["conv1_2"](layers["conv1_1"](image)))]
        x = functional.max_pool2d(levels[1], 3, 2, 1)
        for stage, depth in enumerate(self.depths):
            for block in (layers[f"bb_{stage}_{at}"] for at in range(depth)):
                short = x
                if "short" in block:
                    short = block["short"](functional.avg_pool2d(x, 2, ceil_mode=True) if stage else x)
                x = relu(short + block["conv2"](block["conv1"](block["conv0"](x))))
            levels.append(x)

        def fuse(path, levels):
            x = path["g0_conv"](path["h0_conv"](levels[0]))
            for at in range(1, len(levels)):
                x = path[f"g{at}_conv"](relu(x + path[f"h{at}_conv"](levels[at])))
            return x

        down, up, cross = self.neck.values()
        x = relu(fuse(down, levels[:3]) + fuse(up, levels[2:][::-1]))
        inputs = [cross[f"{name}_conv"](x) for name in ("theta", "phi", "g")]
        ways = [
            relu(cross[f"f{way}_weight_conv"](attend(*inputs, axes)) + cross[f"f{way}_sc_conv"](x))
            for way, axes in (("h", "a*"), ("v", "*a"))
        ]
        x = cross["f_attn_conv"](paddle.concat(ways, 1))
        score, *offsets = (head(x) for pair in self.head.values() for head in pair.values())
        return functional.sigmoid(score), *offsets
