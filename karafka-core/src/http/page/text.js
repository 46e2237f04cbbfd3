// Making elements and wording figures. These files are joined into one module, in the order that
// page.rs gives.

const $ = id => document.getElementById(id);

// The page may be mounted under any prefix, and opened with or without the last slash.
const BASE = location.origin + location.pathname.replace(/\/?$/, '/');

// Keys and errors may hold characters that are invisible, or that reverse the text around them.
const visible = text => text.replace(/[\p{Cc}\p{Bidi_Control}]/gu, found =>
  found === '\n' ? '\\n' : `\\u{${found.codePointAt(0).toString(16)}}`);

// Children that aren't nodes become text, never markup. Null and false are left out.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) element.setAttribute(name, value);
  }
  const shown = children.flat().filter(child => child != null && child !== false);
  element.append(...shown.map(child => child instanceof Node ? child : visible(String(child))));
  return element;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);

// Changes only what differs, so that a refresh keeps the selection, the focus and the scrolling.
function patch(parent, wanted) {
  const present = [...parent.childNodes];
  wanted.forEach((node, index) => {
    const old = present[index];
    if (!old) {
      parent.append(node);
    } else if (old.nodeName !== node.nodeName) {
      old.replaceWith(node);
    } else if (old instanceof Text) {
      if (old.data !== node.data) old.data = node.data;
    } else if (!old.isEqualNode(node)) {
      old.getAttributeNames().filter(name => !node.hasAttribute(name)).forEach(name => old.removeAttribute(name));
      for (const { name, value } of node.attributes) old.setAttribute(name, value);
      patch(old, [...node.childNodes]);
    }
  });
  present.slice(wanted.length).forEach(node => node.remove());
}

const NUMBERS = new Intl.NumberFormat('en');
const count = number => number == null ? '–' : NUMBERS.format(number);
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? '' : 's'}`;
const words = name => name.replaceAll('_', ' ');
const nameOf = partition => `${partition.topic}/${partition.partition}`;
const badge = (tone, text) => html('span', { class: `badge ${tone}` }, text);
const quote = text => html('code', { class: 'quote' }, text);
const emptyRow = (columns, text) => html('tr', {}, html('td', { class: 'empty', colspan: columns }, text));

function span(seconds) {
  if (seconds == null) return '–';
  const whole = Math.max(0, Math.round(seconds));
  for (const [size, unit, part, partUnit] of [[86400, 'd', 3600, 'h'], [3600, 'h', 60, 'min'], [60, 'min', 1, 's']]) {
    const rest = Math.floor(whole % size / part);
    if (whole >= size) return `${Math.floor(whole / size)} ${unit}` + (rest ? ` ${rest} ${partUnit}` : '');
  }
  return `${whole} s`;
}

