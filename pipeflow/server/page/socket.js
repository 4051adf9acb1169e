// A call over one WebSocket. Any other kind of connection exports the same function:
//
//   connect({ token, onMessage, onClose }) resolves, once messages can be sent, to
//     send(message)          a { label, type, data } object for the server
//     setMicrophone(stream)  send this MediaStream from now on
//     close()                hang up; onClose is not called
//
// It plays the agent's audio itself, and deals with `clear` and `mark`. Every other message goes
// to onMessage(message). onClose(reason) is given the end reason. It is called during a click, so
// that it may start audio, and it rejects with a Refusal if the server turns the call down.

import { Microphone, Speaker } from "./audio.js";
import { decode, encodeAudio, encodeMessage } from "./codec.js";
import { post } from "./request.js";

// With this many bytes unsent, the network has stalled, and more audio would only arrive late.
const MOST_UNSENT = 4 << 20;
// An ASGI server has no pings, and would take a page that is only typed into for lost.
const HEARTBEAT_MS = 20000;

export async function connect({ token, onMessage, onClose }) {
  let socket;
  const send = (message) => sendFrame(encodeMessage(message));
  const sendFrame = (frame) => socket?.readyState === WebSocket.OPEN && socket.send(frame);
  const speaker = new Speaker((number) => send({ label: "pipeflow", type: "mark", data: number }));
  const microphone = new Microphone((pcm, rate) => {
    if (socket.bufferedAmount < MOST_UNSENT) sendFrame(encodeAudio(pcm, rate));
  });
  const heartbeat = setInterval(send, HEARTBEAT_MS, { label: "pipeflow", type: "heartbeat" });
  const release = () => {
    clearInterval(heartbeat);
    speaker.close();
    microphone.close();
  };

  try {
    await Promise.all([post("start", token), speaker.ready]);
    socket = await open(token);
  } catch (error) {
    release();
    throw error;
  }

  socket.onmessage = ({ data }) => {
    const { audio, message } = decode(new Uint8Array(data));
    if (audio) speaker.play(audio);
    else if (message.type === "clear") speaker.clear();
    else if (message.type === "mark") speaker.mark(message.data);
    else onMessage(message);
  };
  socket.onclose = ({ reason }) => {
    release();
    onClose(reason || "lost");
  };
  return {
    send,
    setMicrophone: (stream) => microphone.capture(stream),
    close() {
      socket.onmessage = socket.onclose = null;
      socket.close(1000);
      release();
    },
  };
}

function open(token) {
  const url = new URL("../ws", import.meta.url);
  url.protocol = url.protocol.replace("http", "ws");
  url.search = new URLSearchParams({ client: "page", token });
  const socket = new WebSocket(url);
  socket.binaryType = "arraybuffer";
  return new Promise((resolve, reject) => {
    socket.onopen = () => resolve(socket);
    socket.onclose = () => reject(new Error("the socket did not open"));
  });
}
