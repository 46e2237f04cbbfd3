// The tables of partitions and of errors.

const ROWS_AT_FIRST = 100;
const choice = { column: 'State', descending: false, rows: ROWS_AT_FIRST };

const compare = (one, other) => (one > other) - (one < other);
const byName = (one, other) => compare(one.topic, other.topic) || one.partition - other.partition
  || compare(one.consumer_group, other.consumer_group);

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${['B', 'KiB', 'MiB', 'GiB'][power]}`;
}

function noteOn({ blocker, error, paused }) {
  if (blocker) return `offset ${blocker.offset}: ${blocker.error ?? `running for ${span(blocker.age_seconds)}`}`;
  return error ?? (paused === 'backpressure' ? 'the handler is slower than the broker' : '');
}

const numeric = (title, hint, field, word) => ({
  title,
  hint,
  class: 'number',
  cell: partition => word(partition[field]),
  order: (one, other) => (one[field] ?? -1) - (other[field] ?? -1),
});
// Offsets get no separators, so that they can be copied into a command.
const offsetText = offset => offset ?? '–';

function columnsOf(view) {
  const link = name => html('a', { href: '#', 'data-filter': name }, name);
  const name = partition => isTroubled(partition) ? link(nameOf(partition)) : nameOf(partition);
  return [
    { title: 'Partition', cell: name, order: byName },
    view.severalGroups && {
      title: 'Group',
      cell: partition => partition.consumer_group,
      order: (one, other) => compare(one.consumer_group, other.consumer_group),
    },
    { title: 'State', hint: 'Trouble first', cell: stateBadge, order: (one, other) => rank(one) - rank(other) },
    numeric('Lag', 'Offsets from the commit to the end', 'lag', count),
    numeric('Behind', 'The age of the first message that is not done', 'lag_seconds', span),
    ...view.partitions.some(partition => partition.waiting || partition.deferred) ? [
      numeric('Waiting', 'Messages in the lag that wait on purpose', 'waiting', count),
      numeric('Deferred', 'Messages that wait in a deferral topic or a schedule', 'deferred', count),
    ] : [],
    numeric('Committed', 'The last commit that the broker acknowledged', 'committed', offsetText),
    numeric('End', 'The end of the log, as last seen', 'end', offsetText),
    numeric('Jobs', 'Jobs that are running', 'running_jobs', count),
    numeric('Memory', 'What its unfinished messages take', 'held_bytes', size),
    { title: 'Held up by', class: 'note', cell: noteOn },
    view.commands && { title: '', cell: partition => commandButton(partition, 'pause', 'Command…') },
  ].filter(Boolean);
}

// Healthy partitions go between working and idle all the time, which mustn't shuffle the rows.
const rank = partition => isTroubled(partition) ? severity(partition) : 2 * STATE_ORDER.length;

// Every word must match. One like `orders/1` means that partition, and not `orders/10` too.
function matchesFilter(partitions) {
  const [wanted, state] = [$('filter').value.toLowerCase().split(/\s+/).filter(Boolean), $('state').value];
  const names = new Set(partitions.map(partition => nameOf(partition).toLowerCase()));
  return partition => {
    const name = nameOf(partition).toLowerCase();
    const text = [name, partition.consumer_group, words(partition.state), noteOn(partition), partition.blocker?.key]
      .join(' ').toLowerCase();
    return (!state || partition.state === state)
      && wanted.every(word => names.has(word) ? word === name : text.includes(word));
  };
}

function showStates(partitions) {
  const options = STATE_ORDER.map(state => {
    const number = partitions.filter(partition => partition.state === state).length;
    return html('option', { value: state }, `${words(state)} (${count(number)})`);
  });
  patch($('state'), [html('option', { value: '' }, 'all states'), ...options]);
}

function showPartitions(view, matching) {
  const columns = columnsOf(view);
  const order = columns.find(column => column.title === choice.column)?.order ?? byName;
  const [sign, direction] = choice.descending ? [-1, 'descending'] : [1, 'ascending'];
  const sorted = [...matching].sort((one, other) => sign * order(one, other) || byName(one, other));
  const shown = sorted.slice(0, choice.rows);

  patch($('columns'), columns.map(column => html('th',
    { class: column.class, title: column.hint, 'aria-sort': column.title === choice.column ? direction : null },
    column.order ? html('button', { 'data-sort': column.title }, column.title) : column.title)));
  const row = partition =>
    html('tr', {}, columns.map(column => html('td', { class: column.class }, column.cell(partition))));
  const nothing = view.partitions.length ? 'No partition matches.' : 'This process owns no partitions.';
  patch($('partitions'), shown.length ? shown.map(row) : [emptyRow(columns.length, nothing)]);
  const all = view.partitions.length;
  $('shown').textContent = shown.length < all ? `${count(shown.length)} of ${count(all)}` : '';
  $('more').hidden = shown.length === sorted.length;
}

function sortBy(header) {
  const column = header.dataset.sort;
  choice.descending = column === choice.column ? !choice.descending : header.parentNode.classList.contains('number');
  choice.column = column;
}

function showErrors(view) {
  const row = error => {
    const offset = error.offset == null ? '' : ` at ${error.offset}`;
    const group = view.severalGroups && html('small', {}, ` in ${error.consumer_group}`);
    const others = error.partitions > 1
      && html('div', {}, html('small', {}, `and ${plural(error.partitions - 1, 'more partition')}`));
    const where = error.topic ? [nameOf(error), offset, group, others] : error.consumer_group ?? '–';
    const since = error.count > 1 ? `first seen ${span(view.time - error.first_seen)} ago` : null;
    return html('tr', {},
      html('td', { title: new Date(error.last_seen * 1000).toISOString() }, `${span(view.time - error.last_seen)} ago`),
      html('td', {}, error.kind),
      html('td', {}, where),
      html('td', { class: 'number', title: since }, count(error.count)),
      html('td', { class: 'prose' }, quote(error.error), !view.hidden && html('small', {}, error.consequence)));
  };
  const rows = view.recent_errors.map(row);
  patch($('errors'), rows.length ? rows : [emptyRow(5, 'None since the app started.')]);
}

