// Calls a server with Pipecat's client, and prints what the client reported as JSON.
// Usage: node pipecat_client.js START_URL TOKEN < 16 kHz PCM
import { buffer } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

globalThis.window = globalThis;
console.log = console.info = console.debug = console.error; // stdout is for the report
const { LogLevel, PipecatClient } = await import("@pipecat-ai/client-js");
const { WebSocketTransport } = await import("@pipecat-ai/websocket-transport");

const [endpoint, token] = process.argv.slice(2);
const recording = await buffer(process.stdin);
const PIECE_BYTES = 1024; // 32 ms, as in a browser

// Node has no microphone or speaker. The transport takes a stand-in for them as an option.
const played = [];
const devices = {
  setUserAudioCallback(callback) {
    this.capture = callback;
  },
  bufferBotAudio: (samples) => played.push(Buffer.from(samples.buffer)),
  setClientOptions() {},
  async initialize() {},
  async connect() {},
  async disconnect() {},
  tracks: () => ({ local: {} }),
};

const events = [];
const names = [
  "BotReady",
  "UserStartedSpeaking",
  "UserStoppedSpeaking",
  "UserTranscript",
  "BotStartedSpeaking",
  "BotStoppedSpeaking",
  "BotOutput",
  "BotLlmText",
  "BotTtsText",
  "ServerMessage",
  "Error",
  "Disconnected",
];
const record = (name) => (data) => events.push([name, data ?? null]);
const client = new PipecatClient({
  transport: new WebSocketTransport({ mediaManager: devices }),
  callbacks: Object.fromEntries(names.map((name) => [`on${name}`, record(name)])),
});
client.setLogLevel(LogLevel.NONE);

async function until(name, times) {
  while (events.filter(([each]) => each === name).length < times) await sleep(10);
}

async function speak() {
  for (let start = 0; start < recording.length; start += PIECE_BYTES) {
    devices.capture(new Uint8Array(recording.subarray(start, start + PIECE_BYTES)).buffer);
    await sleep(32);
  }
}

async function converse() {
  const headers = new Headers({ authorization: `Bearer ${token}` });
  await client.startBotAndConnect({ endpoint, headers });
  await speak();
  await until("BotStoppedSpeaking", 1);
  await client.sendText("And in writing?");
  await until("BotStoppedSpeaking", 2);
  client.sendClientMessage("note", { page: 7 });
  await until("ServerMessage", 1);
  record("Response")(await client.sendClientRequest("double", 21));
  await client.disconnect();
}

const gaveUp = sleep(30_000).then(() => Promise.reject(new Error("the call stalled")));
await Promise.race([converse(), gaveUp]).catch((error) => record("Failed")(String(error)));
const report = { events, audio: Buffer.concat(played).toString("base64") };
process.stdout.write(JSON.stringify(report), () => process.exit());
