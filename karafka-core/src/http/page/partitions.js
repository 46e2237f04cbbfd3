// The table of partitions. There may be thousands, so the app filters and sorts them, and sends one page.

const ROWS_AT_FIRST = 100;
const choice = { sort: 'state', descending: false, limit: ROWS_AT_FIRST };

const partitionChoice = () => ({ ...choice, filter: $('filter').value.trim(), state: $('state').value });

function noteOn({ blocker, error, paused, pause }) {
  const stored = latest.pauses.find(({ id }) => id === pause);
  if (stored) return `paused ${pauseText(stored)}`;
  if (blocker) return `offset ${blocker.offset}: ${blocker.error ?? `running for ${span(latest.time - blocker.since)}`}`;
  return error ?? (paused === 'backpressure' ? 'the handler is slower than the broker' : '');
}

function sortable(sort, column) {
  const sorted = sort === choice.sort ? (choice.descending ? 'descending' : 'ascending') : null;
  return { ...column, sorted, header: html('button', { 'data-sort': sort }, column.title) };
}

function partitionColumns({ routes, topic }) {
  const name = it => [it.trouble === 'none' ? nameOf(it) : filterLink(nameOf(it), nameOf(it)), inGroup(it)];
  const figure = (field, title, hint, word, minor) => sortable(field, number(title, hint, it => word(it[field]), minor));
  // Only a wide screen has room for these.
  const extra = column => ({ ...column, class: `${column.class} extra` });
  const amount = value => count(value ?? 0);
  // Offsets get no separators, so that they can be copied into a command.
  const offset = value => value ?? '–';
  const waits = routes.some(route => route.waiting || route.deferred);
  return [
    sortable('partition', { title: 'Partition', class: 'title', cell: name }),
    sortable('state', { title: 'State', hint: 'Trouble first, and the longest first', cell: stateBadge }),
    topic && sortable('owners', { title: 'Owner', cell: it => it.owners.join(', ') || '–' }),
    figure('remaining', 'Remaining', 'Messages that are not done', count),
    figure('lag_seconds', 'Behind', 'The age of the first message that is not done', span),
    waits && figure('waiting', 'Waiting', 'Remaining messages that wait on purpose', amount, true),
    waits && figure('deferred', 'Deferred', 'Messages in a deferral topic or a schedule', amount, true),
    figure('committed', 'Committed', 'The last commit that the broker acknowledged', offset, true),
    extra(figure('end', 'End', 'The end of the log, as last seen', offset, true)),
    extra(figure('running_jobs', 'Jobs', 'Jobs that are running', amount, true)),
    extra(figure('held_bytes', 'Memory', 'What its unfinished messages take', size, true)),
    { title: 'Held up by', class: 'note', cell: noteOn },
    takesCommands() && { title: '', class: 'actions', cell: it => commandButton('pause', aboutPartition(it), 'Command…') },
  ];
}

function showPartitions(view) {
  const { partitions, states, matching, total } = view;
  const counts = new Map(states.map(({ state, partitions }) => [state, partitions]));
  const names = [...new Set([...Object.keys(STATES), ...counts.keys()])];
  showOptions($('state'), [['', 'all states'], ...names.map(state => [state, `${words(state)} (${count(counts.get(state) ?? 0)})`])]);
  const nothing = total ? 'No partition matches.' : view.topic ? 'No process reports a partition.' : 'This process owns no partitions.';
  showTable($('partitions'), partitionColumns(view), partitions, partitionKey, nothing);
  showText('shown', partitions.length < total ? `${count(partitions.length)} of ${count(total)}` : '');
  $('more').hidden = partitions.length === matching;
}

function sortBy(header) {
  const { sort } = header.dataset;
  choice.descending = sort === choice.sort ? !choice.descending : header.parentNode.classList.contains('number');
  choice.sort = sort;
}

