// Requests to the app, and the token that they carry. That is kept only in its two fields, the
// banner's and the dialog's, and so goes when the page does.

// The page may be mounted under any prefix, and opened with or without the last slash.
const BASE = location.origin + location.pathname.replace(/\/?$/, '/');
// What the app sends in place of a value.
const HIDDEN = '(hidden)';
const WHY_HIDDEN = {
  token_missing: 'Keys and errors are hidden. Enter the token to see them.',
  wrong_token: 'Keys and errors are hidden, because the token is wrong.',
  no_token_set: 'Keys and errors are hidden. Start the app with a token to see them here.',
};

// What the app said last, at `fleet`.
let latest;

// `fetch` throws on some characters, and no token has them.
function tokenFlaw() {
  const odd = $('token').value.trim().match(/[^ -~]/u)?.[0];
  const name = odd && `U+${odd.codePointAt(0).toString(16).toUpperCase().padStart(4, '0')}`;
  return odd && `the token has the character “${odd}” (${name}), which no token has; check what you pasted`;
}

// Without a token there is no header, which leaves the browser free to send the site's own login.
function authorization() {
  const token = $('token').value.trim();
  return token && !tokenFlaw() ? { Authorization: `Bearer ${token}` } : {};
}

function request(path, parameters, options) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== '');
  return fetch(`${BASE}${path}?${new URLSearchParams(given)}`, { headers: authorization(), ...options });
}

// A proxy in front of the app may answer with anything.
const refusal = async response => response.json().catch(() => ({ error: `the answer was HTTP ${response.status}` }));

// Calls `onLine` with each line of a streamed answer, and throws the app's error.
async function readLines(path, parameters, signal, onLine) {
  const response = await request(path, parameters, { signal });
  if (!response.ok) throw new Error((await refusal(response)).error);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = '', read; !(read = await reader.read()).done;) {
    const lines = (rest + read.value).split('\n');
    rest = lines.pop();
    for (const line of lines.map(line => JSON.parse(line))) {
      if (line.code) throw new Error(line.error);
      onLine(line);
    }
  }
}

const takesCommands = () => latest.takes_commands && latest.access !== 'read';
let isChangingToken = false;

function showLock({ hidden, access }) {
  const why = tokenFlaw() ? sentence(tokenFlaw()) : WHY_HIDDEN[hidden] ?? 'Enter another token.';
  $('locked').hidden = !hidden && !isChangingToken;
  showText('why-hidden', why);
  $('unlock').hidden = hidden === 'no_token_set';
  $('change-token').hidden = access === 'public';
}

$('change-token').addEventListener('click', () => {
  isChangingToken = true;
  showLock(latest);
  $('reader-token').select();
});

$('unlock').addEventListener('submit', async event => {
  event.preventDefault();
  [$('token').value, isChangingToken] = [$('reader-token').value, false];
  await load();
  enterTab();
});

