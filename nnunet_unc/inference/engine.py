"""Running members on one device: for each member's logits, resample, and add to the moments."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from nnunet_unc.errors import UserError, cause_of
from nnunet_unc.inference.device import (
    PRECISIONS,
    REDUCED_BATCH_SHARE,
    MemoryPlan,
    choose_device,
    choose_precision,
    is_out_of_memory,
    may_be_out_of_memory,
)
from nnunet_unc.inference.members import Member, count_passes
from nnunet_unc.inference.network import MemberNetwork
from nnunet_unc.inference.preprocessing import PreparedCase
from nnunet_unc.inference.process_settings import process_settings
from nnunet_unc.inference.sliding_window import SlidingWindowPredictor
from nnunet_unc.models.model import Model
from nnunet_unc.runtime.parallel import Progress
from nnunet_unc.settings import Average, EnsembleOptions
from nnunet_unc.uncertainty.prediction import Prediction

logger = logging.getLogger(__name__)


class Engine:
    """The networks of an ensemble on one device. Only one thread may use it at a time, since weights are swapped."""

    def __init__(self, options: EnsembleOptions) -> None:
        self._options = options
        self.device = choose_device(options.device)
        self.precision = choose_precision(options.precision, self.device)
        self.networks: dict[str, MemberNetwork] = {}
        self._memory = MemoryPlan(moments=options.on_device, volumes=options.on_device)

    @property
    def network_choice(self) -> str | None:
        """Whether the optimised networks run or the plain ones, as a result records it. None before the first case."""
        return "; ".join(dict.fromkeys(network.choice for network in self.networks.values() if network.choice)) or None

    def add_network(self, member: Member) -> None:
        """Build the network of a member's model, unless it is there, and refuse the member if it does not fit."""
        model = member.model
        if model.network_key not in self.networks:
            network = MemberNetwork(model, self.device, PRECISIONS[self.precision], self._options)
            self.networks[model.network_key] = network
        network = self.networks[model.network_key]
        network.load(member, keep=False)
        if self._options.samples and not network.has_dropout:
            raise UserError(
                f"{model.folder} has no dropout, so its samples would all be the same. "
                "Leave --samples out, or train with nnUNetTrainerDropout."
            )

    def predict(
        self,
        case: PreparedCase,
        members: Sequence[Member],
        scratch: Path | None,
        progress: Progress,
    ) -> Prediction:
        """Run members on a case, as `Ensemble.run` describes."""
        labels = members[0].model.dataset.labels
        folds = [member.fold_folder for member in members]
        average = self._average_for(members)

        def attempt(memory: MemoryPlan) -> Prediction:
            workspace = memory.workspace(self.device, scratch)
            counter = _PassCounter(progress, len(members), count_passes(members))

            @functools.lru_cache(maxsize=1)  # a model's members follow each other, and share its image on the device
            def window_of(model: Model) -> SlidingWindowPredictor:
                return SlidingWindowPredictor(
                    self.networks[model.network_key],
                    case.image(model),
                    step_size=self._options.step_size,
                    workspace=workspace,
                    memory=memory,
                    on_passes=counter.add,
                )

            prediction = Prediction(labels, case.frame, workspace, average, folds)
            for member in members:
                logits = window_of(member.model).logits(member)
                prediction.add_member(case.resample(logits, member.model, workspace), logits=True)
            return prediction.finish()

        return self._retry_on_oom(attempt)

    def _average_for(self, members: Sequence[Member]) -> Average:
        """A lone checkpoint whose mirrors became members by default keeps nnU-Net's probability: that of the logits."""
        has_budget = self._options.fast or self._options.passes is not None
        is_lone = len({(member.checkpoint, member.sample) for member in members}) == 1
        return "logits" if is_lone and members[0].is_single_pass and not has_budget else self._options.average

    def _retry_on_oom(self, attempt: Callable[[MemoryPlan], Prediction]) -> Prediction:
        """Make an attempt in inference mode. If the device runs out of memory, start again with less on it."""
        memory = self._memory
        while True:
            try:
                with (
                    torch.inference_mode(),
                    process_settings(self.device, self.precision, tune=self._options.tune_process),
                ):
                    return attempt(memory)
            except RuntimeError as error:
                if not may_be_out_of_memory(error):
                    raise
                cause = cause_of(error)
                lighter = memory.lighter()
                if lighter is None and not is_out_of_memory(error):
                    raise UserError(
                        f"cuDNN cannot run this network on {self.device} ({cause}). If the device has free memory, "
                        "try --plain-network or --precision fp32, or install the torch that is built for it."
                    ) from error
                if lighter is None:
                    raise UserError(
                        f"Even one tile does not fit on {self.device} ({cause}). Free it, or use -device cpu."
                    ) from error
            logger.warning("%s failed (%s). Starting the case again with less on it.", self.device, cause[:100])
            memory = lighter
            self._memory = dataclasses.replace(self._memory, batch_share=REDUCED_BATCH_SHARE)  # for later cases too
            self._release_memory(memory)

    def _release_memory(self, memory: MemoryPlan) -> None:
        if not memory.keep_weights:
            for network in self.networks.values():
                network.drop_kept_weights()
        if self.device.type != "cpu":
            getattr(torch, self.device.type).empty_cache()


@dataclasses.dataclass
class _PassCounter:
    """Counts forward passes over the whole image, and reports them as the number of members that are done."""

    progress: Progress
    members: int
    total_passes: int
    passes: float = 0

    def add(self, passes: float) -> None:
        self.passes += passes
        self.progress(self.passes / self.total_passes * self.members, self.members)
