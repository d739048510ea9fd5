// Bytes are stored as byte-level strings, as in tokenizer.json: one printable character per byte.

const CHARACTER_OF_BYTE = [];
for (let byte = 0, nextCodePoint = 256; byte < 256; byte++) {
  const isPrintable = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte !== 0xad);
  CHARACTER_OF_BYTE.push(String.fromCharCode(isPrintable ? byte : nextCodePoint++));
}
const BYTE_OF_CHARACTER = new Map(CHARACTER_OF_BYTE.map((character, byte) => [character, byte]));

const ESCAPED_BYTE_BASE = 0xdc00;
const ESCAPED_BYTE = /[\udc80-\udcff]/u;
const utf8Encoder = new TextEncoder();
const utf8Decoder = new TextDecoder("utf-8", { ignoreBOM: true });

function toByteLevelString(text) {
  let tokenString = "";
  for (const byte of utf8Encoder.encode(text)) tokenString += CHARACTER_OF_BYTE[byte];
  return tokenString;
}

function fromByteLevelString(tokenString) {
  const bytes = new Uint8Array(tokenString.length);
  for (let index = 0; index < bytes.length; index++)
    bytes[index] = BYTE_OF_CHARACTER.get(tokenString[index]);
  return bytes;
}

const formatHex = (number, digits = 2) => number.toString(16).toUpperCase().padStart(digits, "0");

/** Decode UTF-8, mapping each invalid byte to the lone surrogate ESCAPED_BYTE_BASE + byte. */
function decodeWithSurrogates(bytes) {
  const decoded = utf8Decoder.decode(bytes);
  if (!decoded.includes("\ufffd")) return decoded;
  let text = "";
  for (let offset = 0; offset < bytes.length;) {
    const character = decodeCharacterAt(bytes, offset);
    text += character ?? String.fromCharCode(ESCAPED_BYTE_BASE + bytes[offset]);
    offset += character ? getUtf8Length(bytes[offset]) : 1;
  }
  return text;
}

const getUtf8Length = (leadByte) =>
  leadByte < 0xc0 ? 1 : leadByte < 0xe0 ? 2 : leadByte < 0xf0 ? 3 : 4;

/** Return the original byte length of a `text` from `decodeWithSurrogates`. */
function countUtf8Bytes(text) {
  let length = 0;
  for (const character of text) {
    const codePoint = character.codePointAt(0);
    const isOneByte = codePoint < 0x80 || ESCAPED_BYTE.test(character);
    length += isOneByte ? 1 : codePoint < 0x800 ? 2 : codePoint < 0x10000 ? 3 : 4;
  }
  return length;
}

function decodeCharacterAt(bytes, offset) {
  const slice = bytes.subarray(offset, offset + getUtf8Length(bytes[offset]));
  const text = utf8Decoder.decode(slice);
  const isValid = !text.includes("\ufffd") || slice.join() === "239,191,189";
  return isValid ? text : null;
}
