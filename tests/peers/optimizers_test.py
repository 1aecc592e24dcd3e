"""Kiln's optimizer kernels beside the libraries that they stand in for, over many steps."""

import functools

import pytest

torch = pytest.importorskip("torch")

import host  # noqa: E402

STEPS = 100
# The kernels are elementwise, so the interpreter can check the start of a tensor on its own.
INTERPRETED_ELEMENTS = 40_000


class Trainee:
    """One copy of the weights and the optimizer's state, which Kiln steps."""

    def __init__(self, weights, state_names, place):
        self.interpret = place == "interpreter"
        self.device = "cpu" if self.interpret else place
        self.size = INTERPRETED_ELEMENTS if self.interpret else weights.numel()
        self.tensors = {"p": self.own(weights).clone()}
        self.tensors |= {name: torch.zeros_like(self.tensors["p"]) for name in state_names}
        if "v" in state_names and weights.dtype == torch.float16:
            self.tensors["v"] = self.tensors["v"].float()

    def own(self, tensor):
        return tensor.flatten()[: self.size].to(self.device)

    def step(self, kernel, gradient, **scalars):
        host.call(kernel, interpret=self.interpret, g=self.own(gradient), **self.tensors, **scalars)

    def differing(self, name, expected):
        """How many elements have other bits than those of `expected`."""
        actual, expected = self.tensors[name], self.own(expected.detach())
        bits = {2: torch.int16, 4: torch.int32}[actual.element_size()]
        return int((actual.view(bits) != expected.view(bits)).sum())


@pytest.fixture(params=["cpu", "cuda", "interpreter"])
def place(request, has_gpu):
    if request.param == "cuda" and not (has_gpu and torch.cuda.is_available()):
        pytest.skip("it needs a GPU that both Kiln and torch can use")
    return request.param


def random_problem(shape, dtype=torch.float32):
    """Initial weights, and a fresh gradient for each step."""
    random = torch.Generator().manual_seed(0)
    weights = (0.1 * torch.randn(shape, generator=random)).to(dtype)
    return weights, ((0.01 * torch.randn(shape, generator=random)).to(dtype) for _ in range(STEPS))


@functools.cache
def train_with_lion(weight_decay, places):
    lion_pytorch = pytest.importorskip("lion_pytorch")
    weights, gradients = random_problem((4097, 1024))
    trainees = {place: Trainee(weights, ["m"], place) for place in places}
    peer = lion_pytorch.Lion([weights], lr=1e-4, weight_decay=weight_decay)
    for weights.grad in gradients:
        peer.step()
        for trainee in trainees.values():
            trainee.step("lion", weights.grad, lr=1e-4, weight_decay=weight_decay)
    return weights, peer.state[weights]["exp_avg"], trainees


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_lion_has_the_bits_of_eager_lion_pytorch(weight_decay, place, doctor):
    if torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("torch's scalar CPU path has no fma, and so rounds unlike its other paths")
    # The peer is the slow side, so one run of it serves every place that works here.
    places = ["interpreter"]
    if "cpu" in doctor["devices"]:
        places.append("cpu")
    if "cuda:0" in doctor["devices"] and torch.cuda.is_available():
        places.append("cuda")
    weights, momentum, trainees = train_with_lion(weight_decay, tuple(places))
    assert trainees[place].differing("p", weights) == 0
    assert trainees[place].differing("m", momentum) == 0


def assert_within_rounding(trainee, name, expected):
    # An element near zero carries the errors of the larger values that it has passed through.
    expected = trainee.own(expected.detach())
    scale = float(expected.abs().max())
    torch.testing.assert_close(trainee.tensors[name], expected, rtol=0, atol=4e-6 * scale)


@pytest.mark.parametrize(
    "settings",
    [{}, {"beta1": 0.8, "beta2": 0.95, "eps": 1e-3, "weight_decay": 0.1}],
    ids=["defaults", "custom"],
)
def test_adamw_follows_torch(settings, place):
    weights, gradients = random_problem((67, 129))
    trainee = Trainee(weights, ["m", "v"], place)
    options = dict(settings)
    if options:
        options["betas"] = (options.pop("beta1"), options.pop("beta2"))
    peer = torch.optim.AdamW([weights], lr=1e-3, **options)
    for step, weights.grad in enumerate(gradients, start=1):
        peer.step()
        trainee.step("adamw", weights.grad, step=step, lr=1e-3, **settings)
    assert_within_rounding(trainee, "p", weights)
    assert_within_rounding(trainee, "m", peer.state[weights]["exp_avg"])
    assert_within_rounding(trainee, "v", peer.state[weights]["exp_avg_sq"])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"weight_decay": 0.1},
        {"momentum": 0.9},
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    ],
    ids=["plain", "decay", "momentum", "nesterov"],
)
def test_sgd_follows_torch(settings, place):
    weights, gradients = random_problem((67, 129))
    trainee = Trainee(weights, ["m"] if "momentum" in settings else [], place)
    peer = torch.optim.SGD([weights], lr=1e-2, **settings)
    for weights.grad in gradients:
        peer.step()
        trainee.step("sgd", weights.grad, lr=1e-2, **settings)
    assert_within_rounding(trainee, "p", weights)
    if "momentum" in settings:
        assert_within_rounding(trainee, "m", peer.state[weights]["momentum_buffer"])


@pytest.mark.parametrize("place", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("dtype", host.DTYPES, ids=str)
@pytest.mark.parametrize(
    ("kernel", "state_names", "scalars_at"),
    [
        ("lion", ["m"], lambda step: {}),
        ("adamw", ["m", "v"], lambda step: {"step": step}),
        ("sgd", ["m"], lambda step: {"momentum": 0.9, "nesterov": True}),
    ],
    ids=["lion", "adamw", "sgd"],
)
def test_each_device_gives_the_bits_of_the_interpreter(
    kernel, state_names, scalars_at, dtype, place
):
    weights, gradients = random_problem((67, 129), dtype)
    oracle, compiled = (Trainee(weights, state_names, where) for where in ("interpreter", place))
    for step, gradient in enumerate(gradients, start=1):
        for trainee in (oracle, compiled):
            trainee.step(kernel, gradient, lr=1e-3, weight_decay=0.1, **scalars_at(step))
    assert oracle.differing("p", weights) > 0
    for name, expected in oracle.tensors.items():
        assert compiled.differing(name, expected) == 0
