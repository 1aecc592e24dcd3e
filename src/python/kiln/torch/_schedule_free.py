import torch
from torch.optim.optimizer import ParamsT

from kiln.torch import _master
from kiln.torch._base import Arguments
from kiln.torch._checkpoint import Group, State
from kiln.torch._fused import FusedOptimizer


def _advanced(group: Group) -> Group:
    """The group's running numbers after one more step, and that step's share of the average."""
    step, warmup = group["k"] + 1, group["warmup_steps"]
    lr = float(group["lr"]) * (step / warmup if group["k"] < warmup else 1)
    lr_max = max(lr, group["lr_max"])
    weight = step ** group["r"] * lr_max ** group["weight_lr_power"]
    total = group["weight_sum"] + weight
    share = weight / total if total else 0.0
    return {"k": step, "scheduled_lr": lr, "lr_max": lr_max, "weight_sum": total, "share": share}


class AdamWScheduleFree(FusedOptimizer):
    """The schedulefree package's AdamWScheduleFree, fused. It leaves the gradients as they are.

    Call `train()` before training, and `eval()` before evaluating or saving. `foreach` is accepted
    and changes nothing. The keyword-only options are those of `AdamW`.
    """

    _kernel_name = "adamw_schedule_free"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        *,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
        fused: bool = False,
        master_weights: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "warmup_steps": warmup_steps,
            "r": r,
            "weight_lr_power": weight_lr_power,
            "foreach": foreach,
            "k": 0,
            "train_mode": False,
            "weight_sum": 0.0,
            "lr_max": -1.0,
            "scheduled_lr": 0.0,
        }
        super().__init__(
            params, defaults, state_dtype, stochastic_rounding, seed, fused, master_weights
        )

    def add_param_group(self, param_group: Group) -> None:
        """The new group joins the mode of the first."""
        super().add_param_group(param_group)
        self.param_groups[-1]["train_mode"] = self.param_groups[0]["train_mode"]

    def train(self) -> None:
        """Moves the parameters to where gradients are taken."""
        self._swap(to_train=True)

    def eval(self) -> None:
        """Moves the parameters to the average, which is the model to evaluate and to save."""
        self._swap(to_train=False)

    @torch.no_grad()
    def _swap(self, *, to_train: bool) -> None:
        for group in self.param_groups:
            if group["train_mode"] == to_train:
                continue
            for p in group["params"]:
                if "z" in (state := self.state.get(p, {})):
                    _master.swap_average(p, state, state["z"], group["betas"][0], to_train=to_train)
            group["train_mode"] = to_train

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        self._require_not_negative(group, "lr", "eps")
        for name in ("weight_decay", "warmup_steps", "r", "weight_lr_power"):
            self._require(name, group[name], "be a number", lambda x: x == x)
        self._require("betas[0]", group["betas"][0], "lie in (0, 1]", lambda x: 0 < x <= 1)
        self._require("betas[1]", group["betas"][1], "lie in [0, 1)", lambda x: 0 <= x < 1)
        self._require("inner_momentum", group.get("inner_momentum", 0), "be 0", lambda x: x == 0)

    def _moments(self, group: Group) -> dict[str, str]:
        return {"z": "z", "v": "exp_avg_sq"}

    def _counts_steps(self, group: Group) -> bool:
        return False

    def _start_state(self, group: Group, parameter: torch.Tensor, state: State) -> None:
        super()._start_state(group, parameter, state)
        if group.get("master_weights") and not group["state_dtype"]:
            state["z"] = state["z"].to(torch.promote_types(parameter.dtype, torch.float32))
        state["z"].copy_(parameter)

    def _loss_scaling(self) -> Arguments:
        return {"grad_scale": getattr(self, "grad_scale", None)}

    def _scalars(self, group: Group) -> Arguments:
        after = _advanced(group)
        scalars = {"step": after["k"], "lr": after["scheduled_lr"], "share": after["share"]}
        return scalars | {name: group[name] for name in ("eps", "weight_decay")}

    def _update(self) -> None:
        if not all(group["train_mode"] for group in self.param_groups):
            raise self._refusal("it is in eval mode; call its train() before step()")
        is_on_gpu = any(p.is_cuda for group in self.param_groups for p in group["params"])
        if is_on_gpu and torch.cuda.is_current_stream_capturing():
            raise self._refusal(
                "a step cannot be captured, since the host counts steps; kiln.torch.Optimizer "
                "with kiln.optim.schedule_free can be"
            )
        # The running numbers are the host's, so it must know of a skip.
        if getattr(self, "found_inf", False):
            return
        super()._update()
        for group in self.param_groups:
            group.update(_advanced(group))
            del group["share"]
