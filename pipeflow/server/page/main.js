// The controls, and the life of a call.

import { describeEnd, describeFailure, describeMicrophone } from "./notices.js";
import { shrink } from "./pictures.js";
import * as socket from "./socket.js";
import { Transcript } from "./transcript.js";
import * as webrtc from "./webrtc.js";

const RTVI = "rtvi-ai";
const PAGE = "pipeflow";

const element = (id) => document.getElementById(id);
const transcript = new Transcript(element("transcript"));
const setting = (name) => new URLSearchParams(location.hash.slice(1)).get(name) ?? "";

let call = null;

class Call {
  #connection;
  #microphone;
  #isOver = false;
  #apology = "";
  #speaking = { user: false, bot: false };
  #becomeReady;
  // True once the agent has answered, or false if it never does.
  ready = new Promise((resolve) => (this.#becomeReady = resolve));

  async start() {
    showState("connecting", "Connecting…");
    notify("");
    window.speechSynthesis?.cancel();
    const { connect } = setting("transport") === "webrtc" ? webrtc : socket;
    try {
      this.#connection = await connect({
        token: setting("token"),
        onMessage: (message) => this.#receive(message),
        onClose: (reason) => this.end(reason),
      });
    } catch (error) {
      return this.#finish("Not connected", describeFailure(error));
    }
    if (this.#isOver) return this.#connection.close();
    transcript.beginCall();
    this.#connection.send({ label: RTVI, type: "client-ready", data: { version: "2.1.0" } });
  }

  async send(label, type, data) {
    const isOpen = (await this.ready) && !this.#isOver;
    if (isOpen) this.#connection.send({ label, type, data });
    return isOpen;
  }

  async toggleMicrophone() {
    const [track] = this.#microphone?.getAudioTracks() ?? [];
    if (track?.readyState === "live") track.enabled = !track.enabled;
    else await this.#openMicrophone();
    this.#showActivity();
  }

  async #openMicrophone() {
    if (!(await this.ready)) return;
    element("microphone").disabled = true;
    try {
      this.#microphone = await navigator.mediaDevices.getUserMedia({
        audio: { echoCancellation: true, noiseSuppression: true, autoGainControl: true },
      });
      if (this.#isOver) return this.#closeMicrophone();
      this.#microphone.getAudioTracks()[0].onended = () => {
        notify(describeMicrophone({ name: "NotFoundError" }));
        this.#showActivity();
      };
      await this.#connection.setMicrophone(this.#microphone);
      notify("");
    } catch (error) {
      this.#closeMicrophone();
      if (!this.#isOver) notify(describeMicrophone(error));
    } finally {
      element("microphone").disabled = false;
    }
  }

  #closeMicrophone() {
    this.#microphone?.getTracks().forEach((track) => track.stop());
  }

  hangUp() {
    this.#connection?.close();
    this.end("hang_up");
  }

  end(reason) {
    if (this.#isOver) return;
    transcript.endCall();
    this.#finish("Call ended", this.#apology || describeEnd(reason));
    announce("end", reason);
  }

  #finish(status, notice) {
    if (this.#isOver) return;
    this.#isOver = true;
    this.#becomeReady(false);
    this.#closeMicrophone();
    call = null;
    showState("idle", status);
    notify(notice);
  }

  #receive({ type, data }) {
    const [, who, change] = type.match(/^(user|bot)-(started|stopped)-speaking$/) ?? [];
    if (who) {
      this.#speaking[who] = change === "started";
      if (type === "bot-started-speaking") transcript.beginReply();
      return this.#showActivity();
    }
    switch (type) {
      case "bot-ready":
        this.#becomeReady(true);
        this.#showActivity();
        return announce("ready");
      case "user-transcription":
        element("text").placeholder = "Type a message";
        return transcript.addCallerText(data.text, data.final);
      case "heard":
        return transcript.addHeard(data);
      case "reply-end":
        return transcript.endReply(data);
      case "delay":
        return transcript.addDelay(data);
      case "picture":
        return transcript.addPicture("agent", data);
      case "message":
        return announce("message", data);
      case "error":
        if (!data.fatal) return notify(data.error);
        this.#apology = data.error;
        return window.speechSynthesis?.speak(new SpeechSynthesisUtterance(data.error));
    }
  }

  #showActivity() {
    if (this.#isOver) return;
    const [track] = this.#microphone?.getAudioTracks() ?? [];
    const isListening = track?.readyState === "live" && track.enabled;
    element("microphone").setAttribute("aria-pressed", isListening);
    if (this.#speaking.user) showState("user", "Hearing you");
    else if (this.#speaking.bot) showState("bot", "Speaking");
    else showState("connected", isListening ? "Listening" : "Microphone off");
  }
}

function currentCall() {
  if (!call) (call = new Call()).start();
  return call;
}

function showState(state, status) {
  const isIdle = state === "idle";
  document.body.dataset.state = state;
  element("status").textContent = status;
  element("call-label").textContent = isIdle ? "Start talking" : "Hang up";
  element("microphone").hidden = isIdle;
  if (isIdle) element("microphone").setAttribute("aria-pressed", false);
}

function notify(text) {
  element("notice").textContent = text;
}

function announce(type, detail) {
  window.pipeflow.dispatchEvent(new CustomEvent(type, { detail }));
}

async function sendPicture(file) {
  const sender = currentCall();
  let url;
  try {
    url = await shrink(file);
  } catch {
    await sender.ready;
    return notify("That file is not a picture that this browser can read.");
  }
  if (await sender.send(PAGE, "picture", url.split(",")[1])) {
    notify("");
    transcript.addPicture("caller", url);
    element("text").placeholder = "Ask about your picture";
    element("text").focus();
  }
}

// For the application's own code. See docs/browser.md.
window.pipeflow = Object.assign(new EventTarget(), {
  send: async (message) => (call ? call.send(PAGE, "message", message) : false),
});

element("call").onclick = () => (call ? call.hangUp() : currentCall().toggleMicrophone());
element("microphone").onclick = () => call.toggleMicrophone();
element("attach").onclick = () => element("file").click();
element("file").onchange = ({ target }) => {
  if (target.files[0]) sendPicture(target.files[0]);
  target.value = "";
};
document.onpaste = ({ clipboardData: { files } }) => {
  if (files[0]) sendPicture(files[0]);
};
element("composer").onsubmit = async (event) => {
  event.preventDefault();
  const input = element("text");
  const content = input.value.trim();
  if (!content) return;
  input.value = "";
  if (!(await currentCall().send(RTVI, "send-text", { content }))) input.value ||= content;
};
