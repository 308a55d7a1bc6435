import json
import math
import os
import time
from pathlib import Path

from model_runner.settings import RunnerInfo
from scheduler.messages import Logprob
from scheduler.plan import PAGE_TOKENS, Capacity, StepResult
from server.engine_process import Channel, run
from tests.server.parrot import FAILING_SEED


class Parrot:
    speculation = None

    def __init__(self, settings, progress):
        while os.path.exists(os.environ.get("PARROT_WAITS_FOR_REMOVAL_OF", "")):
            time.sleep(0.02)
        vocabulary = json.loads(Path(settings.folder, "config.json").read_text())["vocab_size"]
        context, slots = settings.max_model_len or 4096, settings.max_num_seqs or 1024
        self.capacity = Capacity(pages=32768, slots=slots, context=context, step_tokens=4096, step_outputs=4096)
        self.info = RunnerInfo("none", "parrot", vocabulary, context, context, 32768 * PAGE_TOKENS, "parrot")
        self.admissions, self.prompts, self.scripts = {}, {}, {}

    def forward(self, plan):
        self.plan = plan
        for admission in plan.admissions:
            self.admissions[admission.slot] = admission
            if folder := os.environ.get("PARROT_SCRIPTS"):
                script = Path(folder, str(admission.sampling.seed))
                self.scripts[admission.slot] = json.loads(script.read_text()) if script.exists() else []
        for write in plan.token_writes:
            self.prompts[write.slot] = write.tokens

    def sample(self, masks):
        self.masks = masks

    def result(self):
        tokens, logprobs, failures = [], {}, {}
        for chunk in self.plan.chunks:
            admission, prompt = self.admissions[chunk.slot], self.prompts[chunk.slot]
            bias, alternatives = admission.sampling.logit_bias, admission.sampling.logprobs
            if admission.sampling.seed == FAILING_SEED:
                failures[chunk.slot] = "RuntimeError"
            end = chunk.start + chunk.count + 1
            for position in range(end - chunk.outputs, end):
                said = position - admission.prompt_length
                token = bias[said % len(bias)][0] if bias and said >= 0 else prompt[position % admission.prompt_length]
                if script := self.scripts.get(chunk.slot):
                    token = script[said % len(script)]
                if (allowed := int.from_bytes(self.masks.get(len(tokens), b""), "little")) and not allowed >> token & 1:
                    token = (allowed & -allowed).bit_length() - 1
                if alternatives is not None:
                    top = [(token, -0.5), *((other, -math.inf) for other in range(100, 120))]
                    logprobs[len(tokens)] = Logprob(-0.5, top[:alternatives])
                tokens.append(token)
        return StepResult(tokens, logprobs, 0.001, failures=failures)


if __name__ == "__main__":
    run(Channel(), Parrot)
