// Polls the status, and shows the summary.

const REFRESH_MS = 2000;
// Longer than the app waits for a stalled listener.
const TIMEOUT_MS = 8000;
const MOST_PROBLEMS = 5;

// The last status, and when it came.
let latest, received;

const totalLag = view => view.partitions.reduce((sum, { lag, remaining }) => sum + (lag ?? remaining ?? 0), 0);

function showHeader(view) {
  const { live, ready } = view.health;
  const troubled = view.partitions.filter(isTroubled).length;
  const groups = visible(view.groups.slice(0, 3).join(', ') + (view.groups.length > 3 ? ', …' : ''));
  document.title = `${troubled ? `(${troubled}) ` : ''}Karafka ${groups}`;
  patch($('groups'), [new Text(groups)]);
  patch($('badges'), [
    badge(view.phase === 'running' ? 'good' : 'warn', view.phase),
    live ? badge('good', 'live') : badge('bad', 'not live'),
    ready ? badge('good', 'ready') : badge('warn', 'not ready'),
  ]);
}

function showProblems({ health: { live, ready, problems }, unresponsive }) {
  const rest = problems.length - MOST_PROBLEMS;
  const lines = [...problems.slice(0, MOST_PROBLEMS), ...(rest > 0 ? [`and ${count(rest)} more`] : [])];
  const banner = html('div', { class: `banner ${live ? 'warn' : 'bad'}` },
    html('b', {}, live ? 'The app is not ready.' : 'The app is not live, and should be restarted.'),
    unresponsive.length > 0 && ' The partitions of a listener that does not answer are missing below.',
    html('ul', {}, lines.map(line => html('li', {}, line))));
  // A ready app's problems are messages that hold partitions up, and those have their cards.
  patch($('problems'), live && ready ? [] : [banner]);
}

function showSummary(view) {
  const { partitions } = view;
  const troubled = partitions.filter(isTroubled);
  const tally = STATE_ORDER.map(state => [troubled.filter(partition => partition.state === state).length, state])
    .filter(([number]) => number).map(([number, state]) => `${count(number)} ${words(state)}`);
  const tone = ['bad', 'warn'].find(tone => troubled.some(partition => toneOf(partition) === tone)) ?? 'good';
  const oldest = partitions.reduce((most, next) => next.lag_seconds > (most?.lag_seconds ?? 0) ? next : most, null);
  const topics = new Set(partitions.map(partition => partition.topic));
  const tile = (name, figure, detail, tone) => html('div', { class: 'panel' },
    html('dt', {}, name), html('dd', {}, html('strong', { class: tone }, figure), html('small', {}, detail)));
  patch($('summary'), [
    tile('Need attention', count(troubled.length), tally.join(', ') || 'nothing is held up', tone),
    tile('Partitions', count(partitions.length), `of ${plural(topics.size, 'topic')}`),
    tile('Lag', count(totalLag(view)), lagTrend()),
    tile('Furthest behind', span(oldest?.lag_seconds), oldest ? nameOf(oldest) : 'by the age of a message'),
  ]);
}

function showSelection() {
  const matching = latest.partitions.filter(matchesFilter(latest.partitions));
  showTrouble(latest, matching);
  showPartitions(latest, matching);
}

function show(status) {
  const groups = [...new Set(status.partitions.map(partition => partition.consumer_group))].sort();
  [latest, received] = [{ ...status, groups, severalGroups: groups.length > 1 }, new Date()];
  $('offline').hidden = true;
  Object.assign($('main'), { hidden: false, className: '' });
  recordLag(totalLag(latest));
  showHeader(latest);
  showHidden(latest);
  showProblems(latest);
  showSummary(latest);
  showChart();
  showStates(latest.partitions);
  showSelection();
  showErrors(latest);
  $('footer').textContent = `Only this process's partitions, as of ${received.toLocaleTimeString()}.`
    + (latest.commands ? '' : ' Commands are off: start the app with a token to give them here.');
}

function showOffline(error) {
  const age = received ? ` What you see is ${span((Date.now() - received) / 1000)} old.` : '';
  $('offline').textContent = `No connection to the app (${error.message}).${age} Trying again…`;
  $('offline').hidden = false;
  $('main').className = 'stale';
  patch($('badges'), [badge('bad', 'no connection')]);
  document.title = 'No connection · Karafka';
}

async function fetchStatus() {
  const response = await fetch(`${BASE}status`, { headers: authorization(), signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}

const update = () => fetchStatus().then(show, showOffline);

function refresh() {
  update().finally(() => setTimeout(refresh, REFRESH_MS));
}

$('main').addEventListener('click', event => {
  const { dataset, id } = event.target;
  if (dataset.command) return openDialog(event.target);
  if (dataset.sort) {
    sortBy(event.target);
  } else if (dataset.filter) {
    // The link's own `#` scrolls up to the card.
    $('filter').value = dataset.filter;
  } else if (id === 'clear') {
    $('filter').value = $('state').value = '';
  } else if (id === 'more') {
    choice.rows *= 4;
  } else {
    return;
  }
  showSelection();
});
$('filter').addEventListener('input', showSelection);
$('state').addEventListener('change', showSelection);
addEventListener('resize', () => latest && showChart());
$('status-link').href = `${BASE}status`;
$('metrics-link').href = `${BASE}metrics`;
refresh();
