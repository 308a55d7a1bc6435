// One reply as it arrives: its reasoning, its answer, its tokens' probabilities and its speed.

import { element, showMarkdown } from "./markdown.js";

export class Reply {
  node = document.querySelector("#reply").content.firstElementChild.cloneNode(true);
  answer = "";
  #reasoning = "";
  #decoder = new TextDecoder(); // a token may end inside a character
  #askedAt = performance.now();
  #first = null; // the time, and the tokens so far, at the first and latest chunks that had any
  #latest = null;
  #tokens = 0;
  #ending = "";

  constructor() {
    this.node.ariaBusy = "true";
  }

  take(chunk) {
    if (chunk.usage) this.#tokens = chunk.usage.completion_tokens;
    for (const { delta, logprobs, finish_reason } of chunk.choices) {
      const entries = logprobs?.content ?? [];
      if (delta.content && !this.answer) this.#part("reasoning").open = false;
      this.answer += delta.content ?? "";
      this.#reasoning += delta.reasoning_content ?? "";
      for (const entry of entries) this.#part("tokens").append(this.#token(entry));
      if (entries.length || delta.content || delta.reasoning_content) {
        this.#tokens += entries.length || 1;
        this.#latest = performance.now();
        this.#first ??= { time: this.#latest, tokens: this.#tokens };
      }
      if (finish_reason === "length") this.#ending = "cut at the token limit";
    }
  }

  end(error) {
    this.node.ariaBusy = "false";
    if (error?.name === "AbortError") this.#ending = "stopped";
    else if (error) this.#part("error").textContent = error.message;
  }

  draw() {
    this.#part("reasoning").hidden = !this.#reasoning.trim();
    showMarkdown(this.#part("reasoning").lastElementChild, this.#reasoning);
    showMarkdown(this.#part("answer"), this.answer);
    this.#part("figures").textContent = [...this.#figures(), this.#ending].filter(Boolean).join(" · ");
  }

  #figures() {
    if (!this.#first) return [];
    const seconds = (this.#latest - this.#first.time) / 1000;
    const later = this.#tokens - this.#first.tokens;
    return [
      `first token in ${Math.round(this.#first.time - this.#askedAt)} ms`,
      later > 0 && seconds > 0 && `${(later / seconds).toFixed(1)} tokens/s`,
      `${this.#tokens} ${this.#tokens === 1 ? "token" : "tokens"}`,
    ];
  }

  #token(entry) {
    const node = element("span", [this.#decoder.decode(Uint8Array.from(entry.bytes), { stream: true })]);
    const odds = ({ token, logprob }) => `${(100 * Math.exp(logprob)).toFixed(1).padStart(5)}%  ${JSON.stringify(token)}`;
    const others = entry.top_logprobs.filter((other) => other.token !== entry.token);
    node.dataset.odds = [`${odds(entry)}  chosen`, ...others.map(odds)].join("\n");
    node.style.setProperty("--unlikely", `${Math.round(100 * (1 - Math.exp(entry.logprob)))}%`);
    return node;
  }

  #part(name) {
    return this.node.querySelector(`.${name}`);
  }
}
