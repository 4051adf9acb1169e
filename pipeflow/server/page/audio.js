// Raw samples in and out, for a connection that has no media tracks.

const CAPTURE_RATE = 16000;
const PLAYBACK_RATE = 24000;

async function workletNode(context, name, options) {
  await context.audioWorklet.addModule(new URL("worklets.js", import.meta.url));
  return new AudioWorkletNode(context, name, options);
}

export class Speaker {
  #context = new AudioContext({ sampleRate: PLAYBACK_RATE });
  #node;

  constructor(onPlayed) {
    this.ready = this.#start(onPlayed);
  }

  async #start(onPlayed) {
    const context = this.#context;
    this.#node = await workletNode(context, "player", { numberOfInputs: 0 });
    // A mark has left the worklet some time before its sound leaves the device.
    this.#node.port.onmessage = ({ data }) =>
      setTimeout(onPlayed, 1000 * (context.outputLatency ?? 0), data);
    this.#node.connect(context.destination);
  }

  play(pcm) {
    this.#node.port.postMessage(pcm, [pcm.buffer]);
  }

  mark(number) {
    this.#node.port.postMessage(number);
  }

  clear() {
    this.#node.port.postMessage("clear");
  }

  close() {
    this.#context.close();
  }
}

export class Microphone {
  // At the device's own rate, since not every browser resamples a microphone.
  #context = new AudioContext();
  #onAudio;

  constructor(onAudio) {
    this.#onAudio = onAudio;
  }

  async capture(stream) {
    const context = this.#context;
    const rate = Math.min(CAPTURE_RATE, context.sampleRate);
    const node = await workletNode(context, "recorder", {
      numberOfOutputs: 0,
      channelCount: 1,
      channelCountMode: "explicit",
      processorOptions: { rate },
    });
    node.port.onmessage = ({ data }) => this.#onAudio(data, rate);
    const lowpass = new BiquadFilterNode(context, { frequency: 0.42 * rate, Q: -3 });
    context.createMediaStreamSource(stream).connect(lowpass).connect(node);
  }

  close() {
    this.#context.close();
  }
}
