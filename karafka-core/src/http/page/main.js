// Polls the app, shows the summary, and switches between the views.

const REFRESH_MS = 2000;
// Longer than the app waits for a stalled listener and for the brokers.
const TIMEOUT_MS = 12000;
const MOST_PROBLEMS = 5;
const TABS = ['overview', 'dead-letters', 'find', 'commands'];

let received;
// Counts the requests, so that an answer to an earlier filter is not shown after a later one's.
let [requests, shown] = [0, 0];

const tab = () => TABS.find(name => location.hash === `#${name}`) ?? TABS[0];
const reporting = view => view.processes.filter(({ presence, id }) => presence === 'reporting' || id === view.served_by);

function showHeader(view) {
  const groups = visible(view.groups.slice(0, 3).join(', ') + (view.groups.length > 3 ? ', …' : ''));
  document.title = `${view.troubled ? `(${view.troubled}) ` : ''}Karafka ${groups}`;
  showText('groups', groups);
  const consumers = reporting(view).filter(process => process.consumes);
  const [ready, silent] = [consumers.filter(it => it.ready).length, view.processes.filter(it => it.presence === 'silent').length];
  const replays = view.replays.filter(({ id, presence }) => runningReplays.has(id) && presence === 'reporting').length;
  patch($('badges'), [
    view.topic
      ? badge(ready && ready === consumers.length ? 'good' : 'warn', `${count(ready)} of ${count(consumers.length)} ready`)
      : healthOf(view.processes[0]),
    silent && badge('bad', `${count(silent)} silent`),
    replays && badge('plain', `${plural(replays, 'replay')} running`),
  ]);
}

function problemBanner(key, tone, title, problems) {
  const readable = problems.filter(problem => problem !== HIDDEN).slice(0, MOST_PROBLEMS);
  const rest = problems.length - readable.length;
  const lines = [...readable, rest > 0 && (readable.length ? `and ${count(rest)} more` : `${plural(rest, 'reason')}, shown with the token`)];
  return html('div', { 'data-key': key, class: `banner ${tone}` },
    html('b', {}, title), html('ul', {}, lines.filter(Boolean).map(line => html('li', {}, line))));
}

// A ready process's problems are messages that hold partitions up, and those have their cards.
function showProblems(view) {
  const unwell = reporting(view).filter(({ live, ready, phase }) => !live || (!ready && (phase === 'running' || !view.topic)));
  const [first, others] = [unwell[0], unwell.length > 1 ? `, like ${count(unwell.length - 1)} more` : ''];
  const name = view.topic ? first?.id : 'The app';
  const title = first?.live ? `${name} is not ready${others}.` : `${name} is not live${others}, and should be restarted.`;
  const stale = view.is_complete ? 'The fleet\'s topic has a problem.' : 'The fleet\'s topic can\'t be read, so other processes may be missing or out of date.';
  patch($('problems'), [
    view.problems.length && problemBanner('fleet', 'warn', stale, view.problems),
    first && problemBanner('process', first.live ? 'warn' : 'bad', title, first.problems),
  ]);
}

function showSummary({ states, troubled, trouble, total, routes, furthest_behind: oldest }) {
  const tally = states.filter(({ troubled }) => troubled).map(({ state, troubled }) => `${count(troubled)} ${words(state)}`);
  const tone = !troubled ? 'good' : trouble.length ? toneOf(trouble[0]) : 'warn';
  const topics = new Set(routes.flatMap(route => route.topics));
  const tile = (name, figure, detail, tone) => html('div', { class: 'panel' },
    html('dt', {}, name), html('dd', {}, html('strong', { class: tone }, figure), faint(detail)));
  patch($('summary'), [
    tile('Need attention', count(troubled), tally.join(', ') || 'nothing is held up', tone),
    tile('Partitions', count(total), `of ${plural(topics.size, 'topic')}`),
    tile('Remaining', count(routes.reduce((sum, route) => sum + route.remaining, 0)), slowestCatchUp(routes)),
    tile('Furthest behind', span(oldest?.lag_seconds), oldest ? nameOf(oldest) : 'by the age of a message'),
  ]);
}

function showFooter({ topic, takes_commands, access }) {
  const scope = topic ? `The fleet on ${topic}` : 'Only this process, since the app has no fleet.topic';
  const commands = !takes_commands ? ' Commands are off: start the app with a token to give them here.'
    : access === 'read' ? ' Your token may only read.' : '';
  showText('footer', `${scope}, as of ${received.toLocaleTimeString()}.${commands}`);
}

function showTab() {
  document.querySelectorAll('[data-tab]').forEach(part => { part.hidden = part.dataset.tab !== tab(); });
  $('tabs').querySelectorAll('a').forEach(link => { link.ariaCurrent = link.hash === `#${tab()}` ? 'page' : null; });
}

function enterTab() {
  showTab();
  if (!latest) return;
  showChart(latest);
  if (tab() === 'dead-letters') lettersScan.start();
}

function show(view) {
  const sum = field => view.states.reduce((sum, state) => sum + state[field], 0);
  const groups = [...new Set(view.routes.map(route => route.consumer_group))].sort();
  const isFirst = !latest;
  [latest, received] = [{ ...view, groups, total: sum('partitions'), troubled: sum('troubled') }, new Date()];
  $('offline').hidden = true;
  Object.assign($('main'), { hidden: false, className: '' });
  findScan.offer(latest.routes);
  const parts = [showReplays, showHeader, showLock, showProblems, showTrouble, showSummary, showChart, showRoutes, showPauses];
  [...parts, showProcesses, showPartitions, showRecentLetters, showErrors, showCommands, showFooter].forEach(part => part(latest));
  if (isFirst) enterTab();
}

function showOffline(error) {
  const age = received ? ` What you see is ${span((Date.now() - received) / 1000)} old.` : '';
  $('offline').textContent = `No connection to the app (${error.message}).${age} Trying again…`;
  $('offline').hidden = false;
  $('main').className = 'stale';
  patch($('badges'), [badge('bad', 'no connection')]);
  document.title = 'No connection · Karafka';
}

// `isRoutine` is for a refresh that the user has not asked for.
async function load(isRoutine) {
  const [serial, route] = [++requests, chartedRoute()];
  const parameters = { ...partitionChoice(), route: route?.route, consumer_group: route?.consumer_group };
  let outcome;
  try {
    const response = await request('fleet', parameters, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    const view = await response.json();
    outcome = () => isRoutine ? refreshing(() => show(view)) : show(view);
  } catch (error) {
    outcome = () => showOffline(error);
  }
  if (serial < shown) return;
  shown = serial;
  outcome();
}

// A tab in the background costs the app nothing.
async function poll() {
  try {
    if (!document.hidden || !latest) await load(true);
  } finally {
    setTimeout(poll, REFRESH_MS);
  }
}

document.addEventListener('click', event => {
  const { dataset, id } = event.target.closest('button, a') ?? { dataset: {} };
  if (dataset.command) return openDialog(dataset);
  if (dataset.letter) return inspectLetter(dataset.letter);
  if (dataset.found) return inspectFound(dataset.found);
  if (dataset.pattern !== undefined) return lettersScan.start({ pattern: dataset.pattern });
  if (dataset.sort) {
    sortBy(event.target);
  } else if (dataset.filter) {
    event.preventDefault();
    $('filter').value = dataset.filter;
    // A partition's card is at the top.
    if (event.target.closest('#partitions')) scrollTo(0, 0); else $('partitions-panel').scrollIntoView();
  } else if (id === 'clear') {
    $('filter').value = $('state').value = '';
  } else if (id === 'more') {
    choice.limit *= 4;
  } else {
    return;
  }
  load();
});
$('filter').addEventListener('input', () => load());
['state', 'charted', 'figure'].forEach(id => $(id).addEventListener('change', () => load()));
addEventListener('hashchange', enterTab);
addEventListener('resize', () => latest && showChart(latest));
$('status-link').href = `${BASE}status`;
$('metrics-link').href = `${BASE}metrics`;
showTab();
poll();
