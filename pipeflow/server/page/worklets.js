// Runs on the audio thread.

const PACKET_SECONDS = 0.02;

// Averages the microphone down to `rate`, and posts it as 16-bit packets.
class Recorder extends AudioWorkletProcessor {
  constructor({ processorOptions: { rate } }) {
    super();
    this.step = sampleRate / rate;
    this.packet = new Int16Array(Math.round(rate * PACKET_SECONDS));
    this.filled = this.sum = this.weight = 0;
  }

  process([[samples]]) {
    // An unplugged microphone gives no samples. Silence lets the caller's turn end.
    for (const sample of samples ?? new Float32Array(128)) {
      const share = Math.min(1, this.step - this.weight);
      this.sum += sample * share;
      this.weight += share;
      if (this.weight < this.step - 1e-9) continue;
      this.packet[this.filled++] = Math.max(-1, Math.min(1, this.sum / this.step)) * 0x7fff;
      this.weight = 1 - share;
      this.sum = sample * this.weight;
      if (this.filled === this.packet.length) {
        this.port.postMessage(this.packet);
        this.filled = 0;
      }
    }
    return true;
  }
}

// Plays a queue of samples and marks, and posts each mark as it is reached.
class Player extends AudioWorkletProcessor {
  constructor() {
    super();
    this.queue = [];
    this.at = 0;
    this.port.onmessage = ({ data }) => {
      if (data === "clear") this.queue.length = this.at = 0;
      else this.queue.push(data);
    };
  }

  process(_, [[output]]) {
    let filled = 0;
    while (this.queue.length && filled < output.length) {
      const next = this.queue[0];
      if (typeof next === "number") {
        this.port.postMessage(this.queue.shift());
      } else if (this.at < next.length) {
        output[filled++] = next[this.at++] / 0x8000;
      } else {
        this.queue.shift();
        this.at = 0;
      }
    }
    output.fill(0, filled);
    return true;
  }
}

registerProcessor("recorder", Recorder);
registerProcessor("player", Player);
