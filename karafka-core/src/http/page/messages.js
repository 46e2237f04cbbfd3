// What the list of dead letters and the search share: a form that starts a scan, its progress, and
// the dialog that shows one message.

const messageName = message => `${nameOf(message)} at ${message.offset}`;
const messageTime = ({ time }) => time == null ? '–' : ago(time, latest.time);

function payloadText({ decoded, payload }, indent) {
  if (typeof decoded === 'string') return decoded;
  return decoded == null ? bytesText(payload) : JSON.stringify(decoded, null, indent);
}

// `name` is the prefix of the ids of a form, its routes, its Cancel button and its progress.
class Scan {
  #running = null;

  constructor(name, path, show) {
    Object.assign(this, { name, path, show });
    this.part('form').addEventListener('submit', event => {
      event.preventDefault();
      this.start();
    });
    this.part('cancel').addEventListener('click', () => this.#running?.abort());
  }

  part = part => $(`${this.name}-${part}`);

  offer(routes) {
    showOptions(this.part('route'), routes.map(route => [routeKey(route), routeName(route)]));
  }

  // A key is taken as it is typed, with any spaces.
  conditions() {
    const { route, ...typed } = Object.fromEntries(new FormData(this.part('form')));
    const trimmed = Object.entries(typed).map(([name, value]) => [name, name === 'key' ? value : value.trim()]);
    return [latest.routes.find(other => routeKey(other) === route), Object.fromEntries(trimmed)];
  }

  say(...children) {
    patch(this.part('progress'), children.flat());
  }

  async start(more = {}) {
    this.#running?.abort();
    const [[route, typed], running] = [this.conditions(), this.#running = new AbortController()];
    const conditions = { ...typed, ...more, consumer_group: route?.consumer_group };
    const banner = (tone, text) => html('p', { class: `banner ${tone}` }, text);
    const notes = result => (result?.notes ?? []).map(note => banner('warn', sentence(note)));
    let last = null;
    this.show(null);
    if (!route) return this.say(banner('plain', 'There is no route to choose.'));
    if (latest.access === 'public') {
      return this.say(banner('plain', `Messages are shown only with a token. ${latest.has_tokens ? 'Enter it above' : 'Start the app with one'}.`));
    }
    this.part('cancel').hidden = false;
    this.say(html('progress', {}), faint('Connecting…'));
    try {
      await readLines(`fleet/topics/${route.route}/${this.path}`, conditions, running.signal, result => {
        const { reading, read, total, scanned, is_done } = last = result;
        refreshing(() => this.show(result, route, conditions));
        this.say(
          !is_done && html('progress', { value: read, max: total }),
          faint(is_done ? `Done, after ${plural(scanned, 'message')}.` : `Reading ${reading}: ${count(read)} of ${count(total)}.`),
          notes(result));
      });
      if (!last?.is_done) throw new Error('the connection ended before the search did');
      this.show(last, route, conditions);
    } catch (error) {
      if (running !== this.#running) return;
      const cancelled = `Cancelled, after ${plural(last?.scanned ?? 0, 'message')}. What is shown is incomplete.`;
      this.say(running.signal.aborted ? banner('warn', cancelled) : banner('bad', `Failed: ${error.message}.`), notes(last));
    }
    this.part('cancel').hidden = running === this.#running;
  }
}

// What the dialog is open for. `fetchWhole` gives the message uncut, as far as the app does.
let inspected;

async function inspect(route, message, moreFacts, fetchWhole) {
  const asked = inspected = {};
  const lines = text => html('pre', {}, text.split('\n').map(line => html('div', {}, line)));
  const header = ({ name, value }) => html('div', {}, html('code', {}, bytesText(name), ': ', bytesText(value) ?? '(null)'));
  const show = message => {
    const payload = payloadText(message, 2);
    showText('message-title', messageName(message));
    patch($('message-facts'), facts([
      ...moreFacts,
      ['Time', message.time != null && clock(message.time)],
      ['Key', message.key == null ? 'none' : html('code', {}, bytesText(message.key))],
      ['Headers', message.headers.length && message.headers.map(header)],
      ['Size', size(message.size) + (message.is_cut ? ', of which the start is shown' : '')],
      [message.decoded == null ? 'Payload' : 'Decoded', payload == null ? 'none' : lines(payload)],
    ]));
    const about = { ...aboutRoute(route), topic: message.topic, key: message.key };
    patch($('message-buttons'), [message.key && !message.is_cut && commandButton('pause', about, 'Pause this key…')]);
  };
  show(message);
  $('message').showModal();
  const whole = message.is_cut && await fetchWhole().catch(() => null);
  if (whole && asked === inspected) show(whole);
}

async function lastLine(route, path, conditions) {
  let last;
  const parameters = { ...conditions, consumer_group: route.consumer_group };
  await readLines(path, parameters, null, line => { last = line; });
  return last;
}

$('message-close').addEventListener('click', () => $('message').close());

