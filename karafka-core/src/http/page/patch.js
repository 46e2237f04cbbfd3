// Brings the page up to date without disturbing whoever is using it.
//
// An element with a `data-key` always stands for the same thing, so a refresh can't turn one
// partition's button into another's. A list with `data-still` keeps its order under the mouse.

let mouse = null;
// Whether the change is a refresh, and not something that the user has asked for.
let isRefresh = false;

addEventListener('pointermove', event => { mouse = event.pointerType === 'mouse' ? event : null; });
document.documentElement.addEventListener('pointerleave', () => { mouse = null; });

const keyOf = node => node.dataset?.key;
let pointed = null;

// Runs a refresh, and scrolls so that the row or the card under the mouse stays there.
function refreshing(change) {
  pointed = mouse && document.elementFromPoint(mouse.clientX, mouse.clientY);
  const anchor = pointed?.closest('[data-still] > *');
  const top = anchor?.getBoundingClientRect().top;
  isRefresh = true;
  try {
    change();
  } finally {
    isRefresh = false;
  }
  if (anchor?.isConnected) scrollBy(0, anchor.getBoundingClientRect().top - top);
}

function update(old, node) {
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  if (old.type === 'checkbox') old.checked = node.checked;
  if (old.isEqualNode(node)) return;
  old.getAttributeNames().filter(name => !node.hasAttribute(name)).forEach(name => old.removeAttribute(name));
  for (const { name, value } of node.attributes) old.setAttribute(name, value);
  patch(old, [...node.childNodes]);
}

// What has gone stays in its place, greyed out, and what is new comes last.
function inOldOrder(present, nodes) {
  const [wanted, known] = [new Set(nodes), new Set(present)];
  for (const gone of present.filter(node => !wanted.has(node))) {
    gone.classList.add('gone');
    gone.querySelectorAll('button, input').forEach(control => { control.disabled = true; });
  }
  return [...present, ...nodes.filter(node => !known.has(node))];
}

// Changes only what differs, so that the selection, the focus and the scrolling are kept.
function patch(parent, wanted) {
  const present = [...parent.childNodes];
  const [keyed, unkeyed] = [new Map(present.map(node => [keyOf(node), node])), present.filter(node => !keyOf(node))];
  let nodes = wanted.filter(Boolean).map(node => {
    const old = keyOf(node) ? keyed.get(keyOf(node)) : unkeyed.shift();
    keyed.delete(keyOf(node));
    if (old?.nodeName !== node.nodeName) return node;
    update(old, node);
    return old;
  });
  if (isRefresh && parent.hasAttribute('data-still') && parent.contains(pointed)) nodes = inOldOrder(present, nodes);

  const kept = new Set(nodes);
  present.filter(node => !kept.has(node)).forEach(node => node.remove());
  // Moving an element takes its focus away, so the others move around it.
  let next = null;
  for (const node of nodes.reverse()) {
    const isPlaced = node.parentNode === parent && (node.nextSibling === next || node.contains(document.activeElement));
    if (!isPlaced) parent.insertBefore(node, next);
    next = node;
  }
}

// A column has a `title` and a `cell`, and may have a `class`, a `hint` and a `header` of its own.
// On a phone each row becomes a block, whose cells are labelled with the titles.
function showTable(parent, allColumns, items, key, nothing) {
  const columns = allColumns.filter(Boolean);
  const header = ({ title, hint, header, class: kind, sorted }) =>
    html('th', { 'data-key': title || 'buttons', class: kind, title: hint, 'aria-sort': sorted }, header ?? title);
  const cell = (item, { title, cell, class: kind }) =>
    html('td', { 'data-key': title || 'buttons', class: kind, 'data-label': title }, cell(item));
  const row = item => html('tr', { 'data-key': key(item) }, columns.map(column => cell(item, column)));
  const empty = html('tr', { 'data-key': 'none' }, html('td', { class: 'empty', colspan: columns.length }, nothing));
  patch(parent, [html('table', {},
    html('thead', {}, html('tr', {}, columns.map(header))),
    html('tbody', { 'data-still': '' }, items.length ? items.map(row) : empty))]);
}

const showText = (id, text) => patch($(id), [new Text(visible(text))]);

function showOptions(select, options) {
  const chosen = options.find(([value]) => value === select.value) ?? options[0];
  patch(select, options.map(([value, label]) => html('option', { 'data-key': `=${value}`, value }, label)));
  if (chosen && select.value !== chosen[0]) select.value = chosen[0];
}

