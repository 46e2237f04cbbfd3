// The dead letters of one route, by error and one by one, and their replays.

// The last listing with its route and conditions, and the places of the letters that are ticked.
let listed = null;
const ticked = new Set();
// The replays that have been seen running, so that the list is read again when one ends.
const runningReplays = new Set();

const placeOf = letter => `${letter.partition}:${letter.offset}`;

function replayButton(choice, count, label) {
  return count > 0 && commandButton('replay', { ...aboutRoute(listed.route), choice, count }, label);
}

function replayChosen(letters, label) {
  const choice = { letters: letters.map(placeOf).join(), again: letters.some(letter => letter.replayed) || null };
  return replayButton(choice, letters.length, label);
}

// It takes no letter that came after the listing, and no more than that has counted.
function replayMatching(more, count, label) {
  const { pending, consumer_group, ...conditions } = listed.conditions;
  return listed.listing.is_done && listed.listing.is_whole && replayButton({ ...conditions, ...more, until: isoTime(listed.listing.time), limit: count }, count, label);
}

function showLetters() {
  $('error-groups-panel').hidden = !listed?.listing.groups.length;
  $('letters-panel').hidden = !listed;
  if (!listed) return;
  const { groups, letters, matching, pending } = listed.listing;
  showTable($('error-groups'), [
    { title: 'Error', class: 'prose title', cell: ({ pattern }) => html('a', { href: '#dead-letters', 'data-pattern': pattern }, quote(pattern)) },
    number('Letters', null, group => count(group.letters)),
    number('Not replayed', null, group => count(group.pending)),
    { title: 'Last', cell: ({ last }) => messageTime({ time: last }) },
    takesCommands() && { title: '', class: 'actions', cell: ({ pattern, pending }) => replayMatching({ pattern }, pending, 'Replay these…') },
  ], groups, group => `=${group.pattern}`);

  const chosen = letters.filter(letter => ticked.has(placeOf(letter)));
  showText('letters-shown', letters.length < matching ? `the newest ${count(letters.length)} of ${count(matching)}` : count(matching));
  patch($('letters-buttons'), [
    listed.conditions.pattern && html('button', { 'data-key': 'all', 'data-pattern': '' }, 'Show every error'),
    html('span', { 'data-key': 'ticked', id: 'replay-ticked' }, replayChosen(chosen, `Replay the ${count(chosen.length)} ticked…`)),
    html('span', { 'data-key': 'matching', id: 'replay-matching' }, replayMatching({}, pending, `Replay all ${count(pending)} that match…`)),
  ]);
  const tick = letter => takesCommands() && html('input', {
    type: 'checkbox', 'data-tick': placeOf(letter), checked: ticked.has(placeOf(letter)) ? '' : null, 'aria-label': 'Choose it',
  });
  const actions = letter => [html('button', { 'data-letter': placeOf(letter) }, 'Inspect'), ' ', replayChosen([letter], 'Replay…')];
  showTable($('letters'), [
    { title: 'Message', class: 'title', cell: letter => html('label', {}, tick(letter), ' ', messageName(letter.message)) },
    { title: 'Failed', cell: messageTime },
    { title: 'Key', class: 'key', cell: letter => bytesText(letter.message.key) },
    number('Attempts', null, letter => count(letter.attempts), true),
    { title: 'Replayed', cell: ({ replayed }) => replayed == null ? '–' : replayed ? badge('good', 'yes') : 'no' },
    { title: 'Error', class: 'note', cell: letter => letter.error },
    { title: '', class: 'actions', cell: actions },
  ], letters, placeOf, 'No dead letter matches.');
}

const lettersScan = new Scan('letters', 'dead-letters', (listing, route, conditions) => {
  listed = listing && { listing, route, conditions };
  if (!listing) ticked.clear();
  showLetters();
});

function letterFacts({ time, attempts, error, replayed }) {
  return [
    ['Error', error && quote(error)],
    ['Failed', time != null && `${clock(time)}, after ${plural(attempts ?? 0, 'attempt')}`],
    ['Replayed', replayed != null && (replayed ? 'yes' : 'no')],
  ];
}

function inspectLetter(place) {
  const [{ route }, letter] = [listed, listed.listing.letters.find(letter => placeOf(letter) === place)];
  const whole = async () => (await lastLine(route, `fleet/topics/${route.route}/dead-letters`, { letters: place })).letters[0].message;
  inspect(route, letter.message, letterFacts(letter), whole);
}

function showReplays({ replays, routes }) {
  lettersScan.offer(routes.filter(route => route.dead_letter_queue));
  const hasEnded = ({ state }) => ['done', 'stopped', 'failed'].includes(state);
  const isLost = replay => !hasEnded(replay) && replay.presence !== 'reporting';
  const state = replay => isLost(replay) ? badge('bad', 'its process is silent')
    : badge({ done: 'good', failed: 'bad', stopped: 'warn' }[replay.state] ?? 'plain', replay.state);
  const progress = ({ chosen, replayed, requeued, state }) => state === 'starting' ? 'taking the lock, and choosing' : [
    html('progress', { value: replayed + requeued, max: chosen }),
    ` ${count(replayed)} of ${count(chosen)}${requeued ? `, ${count(requeued)} requeued` : ''}`,
  ];
  const stop = replay => !hasEnded(replay) && !isLost(replay) && commandButton('stop-replay', { ...aboutRoute(replay), replay: replay.id }, 'Stop…');
  $('replays-panel').hidden = !replays.length;
  showTable($('replays'), [
    { title: 'Route', class: 'title', cell: replay => [replay.route, inGroup(replay)] },
    { title: 'State', cell: state },
    { title: 'Progress', class: 'wide', cell: progress },
    { title: 'Started', cell: replay => [ago(replay.started, latest.time), faint(` in ${replay.process}`)] },
    { title: 'Note', class: 'prose', cell: replay => replay.note },
    takesCommands() && { title: '', class: 'actions', cell: stop },
  ], replays, replay => replay.id);

  const justEnded = replays.filter(hasEnded).filter(replay => runningReplays.delete(replay.id));
  replays.filter(replay => !hasEnded(replay)).forEach(replay => runningReplays.add(replay.id));
  if (listed && justEnded.some(replay => routeKey(replay) === routeKey(listed.route))) lettersScan.start({ pattern: listed.conditions.pattern });
}

$('letters-route').addEventListener('change', () => lettersScan.start());
$('letters').addEventListener('change', ({ target: { checked, dataset } }) => {
  ticked[checked ? 'add' : 'delete'](dataset.tick);
  showLetters();
});

