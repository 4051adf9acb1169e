// The protobuf frames that pipeflow/transports/browser/codec.py describes.

export function encodeAudio(pcm, rate) {
  return sized(2, sized(3, new Uint8Array(pcm.buffer)), [4 << 3, ...varint(rate), 5 << 3, 1]);
}

export function encodeMessage(message) {
  return sized(4, sized(1, new TextEncoder().encode(JSON.stringify(message))));
}

export function decode(bytes) {
  const frame = fields(bytes);
  // A copy, since samples must begin at an even address.
  if (frame[2]) return { audio: new Int16Array(fields(frame[2])[3].slice().buffer) };
  return { message: JSON.parse(new TextDecoder().decode(fields(frame[4])[1])) };
}

export function joined(parts) {
  const bytes = new Uint8Array(parts.reduce((size, part) => size + part.length, 0));
  let at = 0;
  for (const part of parts) {
    bytes.set(part, at);
    at += part.length;
  }
  return bytes;
}

function varint(value) {
  return value < 0x80 ? [value] : [(value & 0x7f) | 0x80, ...varint(value >>> 7)];
}

function sized(number, ...parts) {
  const content = joined(parts);
  return joined([[(number << 3) | 2, ...varint(content.length)], content]);
}

function fields(bytes) {
  const found = {};
  let at = 0;
  const readVarint = () => (bytes[at] & 0x7f) + (bytes[at++] > 0x7f ? readVarint() * 0x80 : 0);
  while (at < bytes.length) {
    const [key, value] = [readVarint(), readVarint()];
    found[key >> 3] = (key & 7) === 2 ? bytes.subarray(at, (at += value)) : value;
  }
  return found;
}
