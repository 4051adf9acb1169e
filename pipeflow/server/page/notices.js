// What the caller is told when something ends or goes wrong.

import { Refusal } from "./request.js";
import { NoRoute } from "./webrtc.js";

const ENDINGS = {
  hang_up: "",
  ended: "The agent ended the call.",
  cancelled: "The agent stopped the call.",
  idle: "The call ended because it had been quiet for a long time.",
  time_limit: "The call reached its time limit.",
  shutdown: "The server is restarting. Please call again.",
  lost: "The connection was lost. Check your network, and call again.",
  not_reading: "The connection was too slow to keep up. Check your network, and call again.",
  no_handshake: "The call took too long to set up. Please call again.",
  too_fast: "The call ended because this page sent too much at once.",
  message_too_big: "The call ended because a message was too big for the server.",
  bad_message: "The call ended because the server could not read a message.",
  error: "Something went wrong on the server. Please call again.",
};

export function describeEnd(reason) {
  return Object.hasOwn(ENDINGS, reason) ? ENDINGS[reason] : `The call ended: ${reason}.`;
}

export function describeFailure(error) {
  if (!isSecureContext) return "Browsers allow calls only over HTTPS, or on localhost.";
  if (error instanceof NoRoute) return "WebRTC could not reach the server. UDP may be blocked.";
  if (!(error instanceof Refusal)) return "The server could not be reached. Please try again.";
  if (error.status === 401) {
    if (error.message.includes("expired")) return "This link has expired. Ask for a new one.";
    if (error.message.includes("needs a token")) {
      return "This page needs a link with a token. Open the whole link that you were given.";
    }
    return "This link is not valid here. It may be incomplete, or the server may have restarted.";
  }
  if (error.status === 403) return `The server refused the call: ${error.message}.`;
  if (error.status === 501) return `This server has no WebRTC: ${error.message}`;
  if (error.status === 503) return "The server can’t take another call now. Try again shortly.";
  return `The server could not start the call (status ${error.status}).`;
}

export function describeMicrophone({ name }) {
  const problem = {
    NotAllowedError: "The microphone is blocked for this page.",
    NotFoundError: "No microphone was found.",
  }[name];
  return `${problem ?? "The microphone could not be opened."} You can type instead.`;
}
