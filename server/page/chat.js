// The conversation, the settings, and what the buttons do.

import { chatChunks, modelName } from "./api.js";
import { element } from "./markdown.js";
import { Reply } from "./reply.js";

const ALTERNATIVES = 4;
const LOADING_POLL_MS = 2000;
const NEAR_THE_END_PX = 60;

const $ = (selector) => document.querySelector(selector);
const settings = $("#settings");
const key = () => $("#key").value.trim();
let turns = []; // each has the user's `question` and its `reply`
let running = null; // aborts the request that is under way

function requestFields() {
  const { system, ...numbers } = Object.fromEntries(new FormData(settings));
  // A question whose reply failed is left out with it: many templates insist that the roles alternate.
  const history = turns.slice(0, -1).filter(({ reply }) => reply.answer);
  const messages = [
    ...(system.trim() ? [{ role: "system", content: system }] : []),
    ...history.flatMap(({ question, reply }) => [
      { role: "user", content: question },
      { role: "assistant", content: reply.answer },
    ]),
    { role: "user", content: turns.at(-1).question },
  ];
  const given = Object.entries(numbers).filter(([, value]) => value !== "");
  const sampling = Object.fromEntries(given.map(([name, value]) => [name, Number(value)]));
  return { messages, ...sampling, logprobs: true, top_logprobs: ALTERNATIVES };
}

async function answerLastQuestion() {
  const turn = turns.at(-1);
  turn.reply?.node.remove();
  const reply = (turn.reply = new Reply());
  reply.node.querySelector(".retry").onclick = () => settingsAreValid() && answerLastQuestion();
  $("#messages").append(reply.node);
  const view = $("main");
  view.scrollTop = view.scrollHeight;

  // At most once a frame, and following the text only for a reader who has not scrolled away from its end.
  let frame = 0;
  let height = view.scrollHeight;
  const draw = () => {
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      const following = view.scrollTop + view.clientHeight > Math.min(height, view.scrollHeight) - NEAR_THE_END_PX;
      reply.draw();
      height = view.scrollHeight;
      if (following) view.scrollTop = height;
    });
  };

  const request = new AbortController();
  setRunning(request);
  try {
    for await (const chunk of chatChunks(requestFields(), key(), request.signal)) {
      reply.take(chunk);
      draw();
    }
    reply.end();
  } catch (error) {
    reply.end(explained(error));
    offerKeyField(error);
  }
  draw();
  if (running === request) setRunning(null);
}

function setRunning(request) {
  running = request;
  $("#send").hidden = Boolean(request);
  $("#stop").hidden = !request;
}

function explained(error) {
  if (error instanceof TypeError) return new Error("The server cannot be reached.");
  if (error.status !== 401) return error;
  showSettings(true);
  return new Error(key() ? "The API key is wrong." : "This server needs an API key. Enter it in the settings.");
}

// A refusal may come at any moment, and the rest of a half-typed message must not land in the key's field.
function offerKeyField(error) {
  if (error?.status === 401 && !$("#prompt").value) $("#key").focus();
}

// Returns the error, if there is one.
async function showModel() {
  const tried = key();
  const outcome = await modelName(tried).catch((error) => error);
  if (tried !== key()) return; // another check follows, and may have been answered already
  if (outcome instanceof Error) {
    $("#notice").textContent = explained(outcome).message;
    if (outcome.status === 503) setTimeout(showModel, LOADING_POLL_MS);
    return outcome;
  }
  $("#model").textContent = outcome;
  $("#notice").textContent = "";
}

function showSettings(shown) {
  settings.hidden = !shown;
  $("#show-settings").ariaExpanded = String(shown);
}

function settingsAreValid() {
  if (!settings.checkValidity()) showSettings(true);
  return settings.reportValidity();
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  const question = $("#prompt").value;
  if (running || !question.trim() || !settingsAreValid()) return;
  $("#prompt").value = "";
  turns.push({ question });
  $("#messages").append(element("article", [question], { className: "user" }));
  answerLastQuestion();
};
$("#prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#composer").requestSubmit();
};
$("#stop").onclick = () => running.abort();
$("#new-chat").onclick = () => {
  running?.abort();
  turns = [];
  $("#messages").replaceChildren();
  $("#prompt").focus();
};
$("#show-settings").onclick = () => showSettings(settings.hidden);
$("#show-probabilities").onclick = ({ target }) => {
  target.ariaPressed = String(document.body.classList.toggle("probabilities"));
};

// The key's field has no name, which keeps it out of the form's data and so out of lasting storage.
settings.oninput = () => {
  localStorage.setItem("tokenmill-settings", JSON.stringify([...new FormData(settings)]));
  sessionStorage.setItem("tokenmill-key", key());
};
$("#key").onchange = showModel;
for (const [name, value] of JSON.parse(localStorage.getItem("tokenmill-settings") ?? "[]")) {
  if (settings.elements[name]) settings.elements[name].value = value;
}
$("#key").value = sessionStorage.getItem("tokenmill-key") ?? "";
showModel().then(offerKeyField);
