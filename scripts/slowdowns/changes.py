"""Each change replaces `old` by `new` in one file of a project."""

from typing import NamedTuple


class Change(NamedTuple):
    name: str
    file: str  # with its project's folder
    old: str
    new: str
    kind: str | None = None  # of the cause that must come first. None if it costs nothing
    blame: str = ""  # a text on the planted line, or in the setting's name
    operators: str | None = None  # a pattern for those that only the fault's work would move most


def _after(name: str, file: str, line: str, added: str, *rest: str) -> Change:
    """`added` may be several lines. They get the indentation of `line`."""
    indent = line[: len(line) - len(line.lstrip())]
    new = "".join(f"\n{indent}{one}" for one in added.split("\n"))
    return Change(name, file, line, line + new, *rest)


_PICTURE = "        picture = self.pixels[index].astype(np.float32) / 255"
_IMAGES_STEP, _CONTROL_STEP = "        optimizer.step()", "    optimizer.step()"
_REWARDS = "        rewards = -np.square(self.places).mean(1)"
_SCORES = "        scores = self.head(hidden)"

FAULTS = [
    _after(
        "a costly augmentation",
        "images/pictures.py",
        _PICTURE,
        "blur = np.fft.irfft2(np.fft.rfft2(picture, (192, 192)))",
        "time",
        "blur =",
        "DataLoader",
    ),
    _after(
        "a list searched for each sample",
        "images/pictures.py",
        _PICTURE,
        "is_broken = index in self.broken * 4",
        "time",
        "is_broken",
        "DataLoader",
    ),
    _after(
        "a slow read",
        "images/pictures.py",
        _PICTURE,
        "import time\ntime.sleep(0.003)",
        "time",
        "sleep",
        "DataLoader",
    ),
    _after(
        "a checkpoint every 10 steps",
        "images/train.py",
        _IMAGES_STEP,
        "steps = locals().get('steps', 0) + 1\nif steps % 10 == 0:\n"
        "    __import__('zlib').compress(network.stages[2].mix.weight.detach().numpy(), 9)",
        "time",
        "compress",
    ),
    _after(
        "a second forward pass for a metric",
        "images/train.py",
        _IMAGES_STEP,
        "accuracy = (network(pictures).argmax(1) == labels).float().mean()",
        "time",
        "accuracy",
        "conv",
    ),
    Change(
        "a wide pooling",
        "images/network.py",
        "x = self.widen(x)",
        "x = nn.functional.max_pool2d(self.widen(x), 5, 1, 2)",
        "time",
        "max_pool2d",
        "pool",
    ),
    _after(
        "one thread",
        "images/train.py",
        "total = 0",
        "torch.set_num_threads(1)",
        "setting",
        "threads",
    ),
    Change(
        "pictures kept to be shown",
        "images/train.py",
        "total += loss.detach()",
        "total += loss.detach()\n        vars().setdefault('shown', []).append(pictures.clone())",
        "memory",
        "shown",
        "clone|empty",
    ),
    _after(
        "a check for NaN",
        "images/network.py",
        "        mixed = self.norm(mixed)",
        "assert not mixed[0, 0].isnan().any()",
        "host_reads",
        "assert",
        "item|local_scalar",
    ),
    _after(
        "a deep copy for a target network",
        "control/train.py",
        _CONTROL_STEP,
        "targets = [__import__('copy').deepcopy(actor) for _ in range(8)]",
        "time",
        "targets",
        "copy_|clone",
    ),
    _after(
        "a loop in Python",
        "control/world.py",
        _REWARDS,
        "far = [sum(float(x) ** 2 for x in row) for row in self.places.repeat(4, 0)]",
        "time",
        "far =",
    ),
    _after(
        "pairwise distances",
        "control/world.py",
        _REWARDS,
        "self.crowd = np.linalg.norm(noise.repeat(3, 0)[:, None] - noise.repeat(3, 0), axis=-1)",
        "time",
        "crowd",
    ),
    _after(
        "a spectral norm for the log",
        "control/train.py",
        _CONTROL_STEP,
        "norm = torch.linalg.svdvals(actor[2].weight.detach()[:384])[0]",
        "time",
        "svdvals",
        "svd",
    ),
    _after(
        "a gradient penalty's extra pass",
        "control/train.py",
        "    optimizer.zero_grad()",
        "torch.autograd.grad(loss, weights, retain_graph=True)",
        "time",
        "autograd.grad",
        "mm",
    ),
    _after(
        "anomaly detection",
        "control/train.py",
        "replay = []",
        "torch.autograd.set_detect_anomaly(True)",
        "setting",
        "anomaly",
    ),
    _after(
        "a replay buffer with no limit",
        "control/train.py",
        _CONTROL_STEP,
        "replay.append(places.repeat(1, 4))",
        "memory",
        "replay.append",
        "repeat|empty",
    ),
    _after(
        "a reward logged at each step",
        "control/train.py",
        "        done.append(pushes)",
        "size = float(pushes.abs().max())",
        "host_reads",
        "size =",
        "item|local_scalar",
    ),
    Change(
        "attention written out",
        "speech/system.py",
        "nn.functional.scaled_dot_product_attention(query, key, value)",
        "((query @ key.mT).double().softmax(-1).float() @ value)",
        "time",
        "softmax",
        "softmax|bmm|copy",
    ),
    _after(
        "a metric that sorts",
        "speech/system.py",
        _SCORES,
        "self.best = scores.detach()[:8].sort(-1).indices[..., -5:]",
        "time",
        "self.best",
        "sort",
    ),
    _after(
        "indexing in a loop, slow only backward",
        "speech/system.py",
        _SCORES,
        "scores = scores + sum(hidden[:, i, :1].mean() for i in range(12))",
        "time",
        "sum(hidden",
        "select|fill_|zero|add_",
    ),
    _after(
        "dropout on a wide layer",
        "speech/system.py",
        "        hidden = self.merge(x).relu()",
        "hidden = nn.functional.dropout(hidden, 0.1)",
        "time",
        "dropout",
        "bernoulli",
    ),
    _after(
        "the Trainer's anomaly detection",
        "speech/train.py",
        "    logger=False,",
        "detect_anomaly=True,",
        "setting",
        "anomaly",
    ),
    _after(
        "outputs kept for the epoch's end",
        "speech/system.py",
        _SCORES,
        "self.outputs.append(scores.detach()[:2].softmax(-1))",
        "memory",
        "self.outputs.append",
        "softmax",
    ),
    Change(
        "a loss logged as a number",
        "speech/system.py",
        "        return loss",
        "        self.last = loss.item()\n        return loss",
        "host_reads",
        "self.last",
        "item|local_scalar",
    ),
]

HARMLESS = [
    Change(
        "a docstring",
        "images/network.py",
        "from torch import nn",
        '"""A net."""\n\nfrom torch import nn',
    ),
    Change("a renamed variable", "images/network.py", "pooled", "averaged"),
    Change(
        "a split line",
        "images/network.py",
        "mixed = self.mix(x.relu())",
        "active = x.relu()\n        mixed = self.mix(active)",
    ),
    Change(
        "joined lines",
        "images/network.py",
        "self.mix(x.relu())\n        mixed = self.norm(mixed)",
        "self.norm(self.mix(x.relu()))",
    ),
    Change("another learning rate", "images/train.py", "lr=0.01", "lr=0.02"),
    _after("a counter", "images/train.py", _IMAGES_STEP, "seen = len(labels)"),
    Change(
        "a helper",
        "images/network.py",
        "        return x + mixed",
        "        return self.join(x, mixed)\n\n    def join(self, a, b):\n        return a + b",
    ),
    Change("a renamed function", "control/train.py", "collect", "roll_out"),
    Change(
        "a wrapped line",
        "control/train.py",
        "rewards - critic(places).squeeze(1)",
        "(\n        rewards\n        - critic(places).squeeze(1)\n    )",
    ),
    Change(
        "swapped lines",
        "control/train.py",
        "done.append(pushes)\n        earned.append(torch.from_numpy(rewards))",
        "earned.append(torch.from_numpy(rewards))\n        done.append(pushes)",
    ),
    Change("another bound", "control/world.py", "-5, 5", "-4, 4"),
    _after(
        "an unused attribute", "control/world.py", "        self.visits = []", "self.name = 'plane'"
    ),
    Change("comments", "control/train.py", "def tower", "# One.\n# Two.\n# Three.\ndef tower"),
    Change(
        "the function's own backward",
        "control/train.py",
        "loss.backward()",
        "torch.autograd.backward([loss])",
    ),
    Change("a renamed layer", "speech/system.py", "self.merge", "self.widen"),
    Change(
        "a function for a method",
        "speech/system.py",
        "self.merge(x).relu()",
        "torch.relu(self.merge(x))",
    ),
    Change("more epochs", "speech/train.py", "max_epochs=100", "max_epochs=200"),
    Change(
        "a direct return",
        "speech/system.py",
        "loss = nn.functional.cross_entropy(scores.flatten(0, 1), tags.flatten())\n"
        "        return loss",
        "return nn.functional.cross_entropy(scores.flatten(0, 1), tags.flatten())",
    ),
    _after("a check of a shape", "speech/system.py", _SCORES, "assert scores.shape[-1] == 256"),
    Change(
        "another decay",
        "speech/system.py",
        "self.parameters())",
        "self.parameters(), weight_decay=0.1)",
    ),
]
