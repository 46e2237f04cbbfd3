// The search for a message, and what became of it.

// The last findings, with their route.
let searched = null;

function fateOf({ fate, until, attempts, letter, skip }) {
  const wait = until > latest.time ? `until ${clock(until)}` : 'and due, or behind an earlier message of its key';
  return {
    waiting: ['plain', 'waiting', 'No commit covers it yet.'],
    handled: ['good', 'handled', 'A commit covers it. One that its route filtered out or skipped looks the same.'],
    skipped: ['warn', 'skipped', skip && `by ${skip.by} at ${clock(skip.time)}: ${skip.command}`],
    deferred: ['warn', 'deferred', `${wait}${attempts ? `, after ${plural(attempts, 'attempt')}` : ''}`],
    dead_lettered: ['bad', 'dead-lettered', letter?.error],
    replayed: ['good', 'replayed', letter?.error && `after: ${letter.error}`],
  }[fate] ?? ['plain', 'not known', 'The search has not read all that would tell.'];
}

const findScan = new Scan('find', 'messages', (findings, route) => {
  searched = findings && { findings, route };
  $('found-panel').hidden = !findings;
  if (!findings) return;
  const { messages, has_more, is_done } = findings;
  const fate = message => {
    const [tone, name, detail] = fateOf(message);
    return [badge(tone, name), ' ', (message.until || message.letter || message.skip) && faint(detail)];
  };
  showText('found-shown', has_more ? `the newest ${count(messages.length)}; older ones match too` : count(messages.length));
  showTable($('found'), [
    { title: 'Message', class: 'title', cell: messageName },
    { title: 'Written', cell: messageTime },
    { title: 'Key', class: 'key', cell: message => bytesText(message.key) },
    { title: 'Fate', class: 'wide wraps', cell: fate },
    { title: 'Payload', class: 'note', cell: message => payloadText(message)?.slice(0, 300) },
    { title: '', class: 'actions', cell: message => html('button', { 'data-found': messageName(message) }, 'Inspect') },
  ], messages, messageName, is_done ? 'No message matches.' : 'None so far.');
});

function inspectFound(name) {
  const [{ route }, message] = [searched, searched.findings.messages.find(message => messageName(message) === name)];
  const [tone, fate, detail] = fateOf(message);
  const { topic, partition, offset, letter } = message;
  const whole = async () => (await lastLine(route, `fleet/topics/${topic}/messages`, { partition, offset })).messages[0];
  inspect(route, message, [['Fate', [badge(tone, fate), ' ', !letter && detail]], ...letter ? letterFacts(letter) : []], whole);
}

