// A call over WebRTC, with the interface that socket.js describes.
// pipeflow/transports/webrtc/peer.py describes the data channel.

import { decode, encodeMessage, joined } from "./codec.js";
import { post } from "./request.js";

const PIECE_BYTES = (16 << 10) - 1;
const GATHERING_MS = 3000;
const CONNECTING_MS = 12000;

export class NoRoute extends Error {}

export async function connect({ token, onMessage, onClose }) {
  const { iceServers } = await post("webrtc/start", token);
  const peer = new RTCPeerConnection({ iceServers, bundlePolicy: "max-bundle" });
  const { sender, receiver } = peer.addTransceiver("audio");
  const channel = peer.createDataChannel("pipeflow", { negotiated: true, id: 0 });
  channel.binaryType = "arraybuffer";
  const speaker = Object.assign(new Audio(), { srcObject: new MediaStream([receiver.track]) });
  speaker.autoplay = true;

  const close = () => {
    channel.onmessage = channel.onclose = peer.onconnectionstatechange = null;
    removeEventListener("pagehide", leave);
    speaker.srcObject = null;
    peer.close();
  };
  const end = (reason) => {
    close();
    onClose(reason);
  };
  const leave = () => end("hang_up");

  try {
    await negotiate(peer, channel, token, iceServers.length > 0);
  } catch (error) {
    close();
    throw error;
  }

  const join = joiner((frame) => onMessage(decode(frame).message));
  channel.onmessage = ({ data }) => (typeof data === "string" ? end(data) : join(data));
  channel.onclose = () => end("lost");
  peer.onconnectionstatechange = () => peer.connectionState === "failed" && end("lost");
  addEventListener("pagehide", leave);
  return {
    send: (message) => channel.readyState === "open" && sendInPieces(channel, message),
    setMicrophone: (stream) => sender.replaceTrack(stream.getAudioTracks()[0]),
    close,
  };
}

async function negotiate(peer, channel, token, hasIceServers) {
  await peer.setLocalDescription();
  // Only an ICE server can find an address that the server would use.
  if (hasIceServers) {
    const isDone = () => peer.iceGatheringState === "complete";
    await until(isDone, peer, "icegatheringstatechange", GATHERING_MS);
  }
  await peer.setRemoteDescription(await post("webrtc/offer", token, peer.localDescription));
  const isOpen = () => channel.readyState === "open";
  if (!(await until(isOpen, channel, "open", CONNECTING_MS))) throw new NoRoute();
}

function until(isSo, target, event, milliseconds) {
  return new Promise((resolve) => {
    const check = () => isSo() && resolve(true);
    target.addEventListener(event, check);
    setTimeout(resolve, milliseconds, false);
    check();
  });
}

function sendInPieces(channel, message) {
  const frame = encodeMessage(message);
  for (let start = 0; start < frame.length; start += PIECE_BYTES) {
    const end = start + PIECE_BYTES;
    channel.send(joined([[end < frame.length ? 1 : 0], frame.subarray(start, end)]));
  }
}

function joiner(onFrame) {
  const parts = [];
  return (data) => {
    const piece = new Uint8Array(data);
    parts.push(piece.subarray(1));
    if (!piece[0]) onFrame(joined(parts.splice(0)));
  };
}
