// The tables of routes, pauses and processes.

const routeKey = ({ route, consumer_group }) => `${route} ${consumer_group}`;
const aboutRoute = ({ route, consumer_group }) => ({ topic: route, consumer_group });
const number = (title, hint, cell, minor) => ({ title, hint, cell, class: `number ${minor ? 'minor' : ''}` });
const filterLink = (filter, text) => html('a', { href: '#overview', 'data-filter': filter }, text);

function routeName(route) {
  const isShared = latest.routes.some(other => other.route === route.route && other.consumer_group !== route.consumer_group);
  return isShared ? `${route.route} in ${route.consumer_group}` : route.route;
}

// Worst last.
const CATCH_UP = {
  caught_up: () => ['good', 'caught up'],
  catching_up: seconds => ['plain', `caught up in ${span(Math.max(seconds, 1))}`],
  unknown: () => ['plain', 'not known yet'],
  not_catching_up: () => ['warn', 'not catching up'],
  held_up: () => ['warn', 'held up'],
};
const catchUp = ({ state, seconds }) => CATCH_UP[state](seconds);

function slowestCatchUp(routes) {
  const rank = ({ state }) => Object.keys(CATCH_UP).indexOf(state);
  const all = routes.map(route => route.catch_up).sort((one, other) => rank(one) - rank(other) || one.seconds - other.seconds);
  return all.length ? catchUp(all.at(-1))[1] : 'messages';
}

function limitsOf({ concurrency, limits }) {
  const set = text => html('span', { class: 'badge warn', title: `set by ${limits.by} at ${clock(limits.time)}` }, text);
  return [
    limits?.concurrency ? set(`${count(limits.concurrency)} at once`) : concurrency && `${count(concurrency)} at once`,
    limits?.throttle && ' ',
    limits?.throttle && set(`${count(limits.throttle.count)} in ${limits.throttle.per_seconds} s`),
  ];
}

function showRoutes({ routes }) {
  const outage = route => route.outage && badge('warn', `outage for ${span(latest.time - route.outage.since)}`);
  showTable($('routes'), [
    { title: 'Route', class: 'title', cell: route => [filterLink(route.route, route.route), inGroup(route)] },
    number('Per second', 'Messages handled, dropped or given up on', route => perSecond(route.rate)),
    number('Remaining', 'Messages that are not done', route => count(route.remaining)),
    number('Deferred', 'Messages in a deferral topic or a schedule', route => count(route.deferred)),
    number('Partitions', null, route => count(route.partitions), true),
    { title: 'Catch-up', class: 'wide', cell: route => [badge(...catchUp(route.catch_up)), ' ', outage(route)] },
    routes.some(route => route.concurrency || route.limits) && { title: 'Limits', hint: 'In each process', cell: limitsOf },
    takesCommands() && { title: '', class: 'actions', cell: route => commandButton('pause', aboutRoute(route), 'Command…') },
  ], routes, routeKey, 'No process reports a route.');
}

function showPauses({ pauses }) {
  // Without its key, a key's pause would be taken for the topic's.
  const resume = ({ consumer_group, topic, partition, key }) => key !== HIDDEN && commandButton('resume', { consumer_group, topic, partition, key });
  $('pauses-panel').hidden = !pauses.length;
  showTable($('pauses'), [
    { title: 'What', class: 'title', cell: pause => [targetName(pause), inGroup(pause)] },
    { title: 'Since', cell: pause => ago(pause.time, latest.time) },
    { title: 'Until', cell: ({ until }) => until ? `${clock(until)}, in ${span(until - latest.time)}` : 'it is resumed' },
    { title: 'By', cell: pause => pause.by },
    { title: 'Reason', class: 'prose', cell: pause => pause.reason },
    takesCommands() && { title: '', class: 'actions', cell: resume },
  ], pauses, pause => pause.id, 'Nothing is paused.');
}

function healthOf({ presence, reported, phase, live, ready }) {
  if (presence === 'silent') return badge('bad', `silent for ${span(latest.time - reported)}`);
  if (presence === 'stopped') return badge('plain', 'stopped');
  if (phase !== 'running') return badge('warn', phase);
  return !live ? badge('bad', 'not live') : ready ? badge('good', 'ready') : badge('warn', 'not ready');
}

function showProcesses({ processes, served_by }) {
  const tally = presence => processes.filter(process => process.presence === presence).length;
  showText('process-count', `${count(tally('reporting'))} reporting${tally('silent') ? `, ${count(tally('silent'))} silent` : ''}`);
  const role = ({ id, consumes, presence }) => faint(consumes || presence === 'stopped' ? '' : ' console', id === served_by ? ' (this one)' : '');
  showTable($('processes'), [
    { title: 'Process', class: 'title', cell: process => [filterLink(process.id, process.id), role(process)] },
    { title: 'Health', cell: healthOf },
    { title: 'Version', cell: process => [process.version, ' ', faint(`karafka ${process.karafka_version}`)] },
    number('Partitions', null, process => count(process.partitions)),
    number('Per second', null, process => perSecond(process.rate), true),
    number('Remaining', null, process => count(process.remaining), true),
    { title: 'Started', class: 'minor', hint: 'With its process id', cell: it => [ago(it.started, latest.time), faint(` pid ${it.pid}`)] },
    { title: 'Problem', class: 'note', cell: process => process.presence === 'reporting' && process.problems[0] },
  ], processes, process => process.id, 'No process reports.');
}

