// The chart of the total lag. Its history lives in the page, so the app keeps none.

const LONGEST_HISTORY = 30 * 60;
// No line is drawn across a longer silence.
const LONGEST_GAP = 15;
const SHORT_NUMBERS = new Intl.NumberFormat('en', { notation: 'compact', maximumFractionDigits: 1 });
const samples = [];

function recordLag(lag) {
  const at = Date.now() / 1000;
  samples.push({ at, lag });
  while (samples[0].at < at - LONGEST_HISTORY) samples.shift();
}

function lagTrend() {
  const last = samples.at(-1);
  const first = samples.find(sample => sample.at >= last.at - 60);
  const [change, time] = [last.lag - first.lag, span(last.at - first.at)];
  if (first === last) return 'messages';
  return change ? `${change > 0 ? 'up' : 'down'} ${count(Math.abs(change))} in ${time}` : `level for ${time}`;
}

// A round number whose half is round too.
function ceiling(value) {
  const size = 10 ** Math.floor(Math.log10(Math.max(value, 10)));
  return [1, 2, 3, 4, 6, 8, 10].map(step => step * size).find(round => round >= value);
}

function showChart() {
  const [width, height, left, above, below] = [$('chart').clientWidth, 130, 44, 8, 18];
  const now = samples.at(-1).at;
  const period = [60, 120, 240, 600, 1200].find(period => period >= now - samples[0].at) ?? LONGEST_HISTORY;
  const most = ceiling(Math.max(...samples.map(sample => sample.lag)));
  const x = at => (left + (width - left - 2) * (1 - (now - at) / period)).toFixed(1);
  const y = lag => (above + (height - above - below) * (1 - lag / most)).toFixed(1);

  const runs = [];
  samples.forEach((sample, index) => {
    if (!index || sample.at - samples[index - 1].at > LONGEST_GAP) runs.push([]);
    runs.at(-1).push(sample);
  });
  const points = run => [run[0], ...run].map(({ at, lag }) => `${x(at)},${y(lag)}`).join(' ');
  const area = run => `M${x(run[0].at)},${y(0)} ${points(run)} V${y(0)}Z`;
  const label = (x, y, anchor, text) => svg('text', { x, y, 'text-anchor': anchor }, text);

  patch($('chart'), [svg('svg', { width, height, role: 'img', 'aria-label': `Lag: ${lagTrend()}` },
    [0, most / 2, most].flatMap(lag => [
      svg('path', { class: 'grid', d: `M${left},${y(lag)} H${width}` }),
      label(left - 6, Number(y(lag)) + 4, 'end', SHORT_NUMBERS.format(lag)),
    ]),
    label(left, height - 2, 'start', `${span(period)} ago`),
    label(x(now - period / 2), height - 2, 'middle', `${span(period / 2)} ago`),
    label(width, height - 2, 'end', 'now'),
    svg('path', { class: 'area', d: runs.map(area).join('') }),
    svg('path', { class: 'line', d: runs.map(run => `M${points(run)}`).join('') }))]);
}

