// The conversation on the screen. Words only ever become text nodes.

const MOST_ENTRIES = 500;
const LEAST_DELAY = 0.005;
const COLOURS = 6;
const NAMES = { caller: "You", agent: "Agent" };
const STAGE_NAMES = [
  [/STT/, "Speech to text"],
  [/UserAggregator/, "End of turn"],
  [/LLM\w*Service|LLM$/, "LLM"],
  [/TTS/, "Text to speech"],
  [/^RemoteOutput$/, "Output"],
  [/^tools$/, "Tools"],
];

function make(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const milliseconds = (seconds) => `${Math.round(seconds * 1000).toLocaleString("en")} ms`;

export class Transcript {
  #log;
  #turn = null;
  #reply = null;
  #stages = [];

  constructor(log) {
    this.#log = log;
  }

  beginCall() {
    if (this.#log.children.length) this.#log.append(make("p", "divider", "New call"));
  }

  endCall() {
    this.#endTurn();
    this.endReply({});
  }

  addCallerText(text, isFinal) {
    if (!this.#turn) {
      // Screen readers are spared the guesses.
      const guess = Object.assign(make("span", "interim"), { ariaHidden: "true" });
      this.#turn = this.#add("caller", make("p", "bubble", make("span", "words"), guess));
    }
    const [words, guess] = this.#turn.querySelectorAll(".words, .interim");
    const spaced = words.textContent && text ? ` ${text}` : text;
    guess.textContent = isFinal ? "" : spaced;
    if (isFinal) words.append(spaced);
    if (!words.textContent && !text) this.#endTurn(); // the guess was taken back
  }

  #endTurn() {
    this.#turn?.querySelector(".interim").remove();
    if (this.#turn?.querySelector(".words").textContent === "") this.#turn.remove();
    this.#turn = null;
  }

  beginReply() {
    if (this.#reply) return;
    this.#endTurn();
    this.#reply = this.#add("agent", make("p", "bubble", make("span", "words")));
    this.#reply.ariaBusy = "true";
  }

  addHeard(text) {
    this.beginReply();
    const words = this.#reply.querySelector(".words");
    words.append(words.textContent ? text : text.trimStart());
  }

  endReply({ interrupted, unheard }) {
    const reply = this.#reply;
    if (!reply) return;
    this.#reply = reply.ariaBusy = null;
    const bubble = reply.querySelector(".bubble");
    if (unheard?.trim()) {
      const space = bubble.textContent && /^\s/.test(unheard) ? " " : "";
      const struck = Object.assign(make("del", "", unheard.trim()), { title: "Not heard" });
      bubble.append(space, make("span", "unseen", " Not heard: "), struck);
    }
    if (!bubble.textContent) reply.remove();
    else if (interrupted) reply.querySelector(".who").append(make("span", "tag", "interrupted"));
  }

  addDelay({ total, parts }) {
    this.beginReply();
    const bar = Object.assign(make("div", "bar"), { ariaHidden: "true" });
    const legend = make("ul", "legend");
    for (const [stage, seconds] of parts.filter(([, seconds]) => seconds >= LEAST_DELAY)) {
      if (!this.#stages.includes(stage)) this.#stages.push(stage);
      const colour = `colour-${this.#stages.indexOf(stage) % COLOURS}`;
      const name = STAGE_NAMES.find(([pattern]) => pattern.test(stage))?.[1] ?? stage;
      bar.appendChild(make("span", colour)).style.flexGrow = seconds * 1000;
      const item = make("li", colour, `${name} `, make("b", "", milliseconds(seconds)));
      legend.appendChild(item).title = stage;
    }
    const summary = make("span", "total", "Replied in ", make("b", "", milliseconds(total)));
    const delay = make("div", "delay", summary, bar, legend);
    delay.ariaLive = "off";
    this.#reply.append(delay);
  }

  addPicture(who, src) {
    const alt = who === "agent" ? "A picture from the agent" : "Your picture";
    if (!this.#turn?.querySelector(".interim").textContent) this.#endTurn();
    this.#add(who, Object.assign(make("img"), { src, alt }));
  }

  #add(who, content) {
    if (this.#log.children.length >= MOST_ENTRIES) this.#log.firstElementChild.remove();
    const entry = make("div", `entry ${who}`, make("p", "who", NAMES[who]), content);
    return this.#log.appendChild(entry);
  }
}
