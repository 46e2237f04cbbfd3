// Making elements and wording figures. These files are joined into one module, in the order that
// page.rs gives.

const $ = id => document.getElementById(id);

// Keys and errors may hold characters that are invisible, or that reverse the text around them.
const visible = text => text.replace(/[\p{Cc}\p{Bidi_Control}]/gu, found =>
  found === '\n' ? '\\n' : `\\u{${found.codePointAt(0).toString(16)}}`);

// Children that aren't nodes become text, never markup. Null and false are left out.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) element.setAttribute(name, value);
  }
  const shown = children.flat(2).filter(child => child != null && child !== false);
  element.append(...shown.map(child => child instanceof Node ? child : visible(String(child))));
  return element;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);

const NUMBERS = new Intl.NumberFormat('en');
const count = number => number == null ? '–' : NUMBERS.format(number);
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? '' : 's'}`;
const words = name => name.replaceAll('_', ' ');
const nameOf = partition => `${partition.topic}/${partition.partition}`;
const badge = (tone, text) => html('span', { class: `badge ${tone}` }, text);
const quote = text => html('code', { class: 'quote' }, text);
const faint = (...text) => html('small', {}, ...text);
const sentence = text => `${text[0].toUpperCase()}${text.slice(1)}.`;
const perSecond = rate => rate >= 100 ? count(Math.round(rate)) : String(Math.round(rate * 10) / 10);
// A key or a payload is a string, or has its bytes in hexadecimal.
const bytesText = bytes => bytes?.hex === undefined ? bytes : `0x${bytes.hex}`;
const isoTime = seconds => new Date(seconds * 1000).toISOString();
const clock = seconds => new Date(seconds * 1000).toLocaleString([], { dateStyle: 'medium', timeStyle: 'long' });
const ago = (seconds, now) => html('time', { title: clock(seconds) }, `${span(now - seconds)} ago`);

function size(bytes = 0) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${['B', 'KiB', 'MiB', 'GiB'][power]}`;
}

// Terms and their values, without those that have none.
const facts = pairs => pairs.filter(([, value]) => value)
  .flatMap(([name, value]) => [html('dt', { 'data-key': name }, name), html('dd', { 'data-key': `${name}:` }, value)]);

function span(seconds) {
  if (seconds == null) return '–';
  const whole = Math.max(0, Math.round(seconds));
  for (const [size, unit, part, partUnit] of [[86400, 'd', 3600, 'h'], [3600, 'h', 60, 'min'], [60, 'min', 1, 's']]) {
    const rest = Math.floor(whole % size / part);
    if (whole >= size) return `${Math.floor(whole / size)} ${unit}` + (rest ? ` ${rest} ${partUnit}` : '');
  }
  return `${whole} s`;
}

