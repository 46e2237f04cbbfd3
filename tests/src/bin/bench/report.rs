//! The results: a table in Markdown, and a chart in SVG.

use std::fmt::{self, Write};

use crate::meter::Outcome;

/// One contender's runs of one workload.
pub(crate) struct Row {
    pub(crate) workload: &'static str,
    pub(crate) name: &'static str,
    pub(crate) ours: bool,
    pub(crate) outcomes: Vec<Outcome>,
}

/// A median, with the lowest and the highest.
struct Spread(f64, f64, f64);

impl Row {
    fn spread(&self, figure: impl Fn(&Outcome) -> f64) -> Spread {
        let mut figures: Vec<_> = self.outcomes.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        let last = figures.len() - 1;
        Spread(figures[last / 2].midpoint(figures[last.div_ceil(2)]), figures[0], figures[last])
    }

    /// Its median rate over that of its workload's first row; `None` if no messages flow.
    fn ratio(&self, rows: &[Self]) -> Option<f64> {
        let base = rows.iter().find(|row| row.workload == self.workload)?.spread(Outcome::rate).0;
        (base > 0.0).then(|| self.spread(Outcome::rate).0 / base)
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}–{})", rounded(self.0), rounded(self.1), rounded(self.2))
    }
}

/// Three significant digits, since the noise is larger than the fourth.
fn rounded(figure: f64) -> String {
    let (scaled, unit) = match figure {
        1e6.. => (figure / 1e6, "M"),
        1e4.. => (figure / 1e3, "k"),
        _ => (figure, ""),
    };
    let decimals = usize::from(scaled < 100.0) + usize::from(scaled < 10.0);
    format!("{scaled:.decimals$}{unit}")
}

pub(crate) fn table(rows: &[Row]) -> String {
    let mut table =
        "| Workload | Contender | Messages/s | Ratio | CPU per message, ns | Peak resident, MiB | Also |\n".to_owned();
    table += "|---|---|--:|--:|--:|--:|---|\n";
    for row in rows {
        let [rate, cpu, resident] =
            [Outcome::rate, Outcome::cpu_nanos_each, Outcome::resident_mebibytes].map(|of| row.spread(of));
        let flow = row.ratio(rows).map_or("| |".into(), |ratio| format!("{rate} | {ratio:.2} | {cpu}"));
        let others =
            row.outcomes[0].others.keys().map(|name| format!("{name}: {}", row.spread(|outcome| outcome.others[name])));
        let _ = writeln!(
            table,
            "| {} | {} | {flow} | {resident} | {} |",
            row.workload,
            row.name,
            others.collect::<Vec<_>>().join("; ")
        );
    }
    table
}

/// Bars of the ratios, for the workloads in which the framework meets other contenders.
pub(crate) fn chart(rows: &[Row]) -> String {
    const LEFT: f64 = 270.0;
    const WIDTH: f64 = 380.0;
    let contested = |row: &&Row| rows.iter().any(|other| other.workload == row.workload && !other.ours);
    let ratios: Vec<_> = rows.iter().filter(contested).filter_map(|row| Some((row, row.ratio(rows)?))).collect();
    let scale = WIDTH / ratios.iter().map(|(_, ratio)| *ratio).fold(1.0, f64::max);
    let (mut body, mut y, mut workload) = (String::new(), 34, "");
    for (row, ratio) in ratios {
        if std::mem::replace(&mut workload, row.workload) != row.workload {
            y += 10;
            let _ = writeln!(body, r#"<text x="10" y="{}" font-weight="bold">{workload}</text>"#, y + 12);
        }
        let (length, colour, base) = (ratio * scale, if row.ours { "#c2410c" } else { "#94a3b8" }, y + 12);
        let _ = writeln!(body, r#"<text x="{}" y="{base}" text-anchor="end">{}</text>"#, LEFT - 8.0, row.name);
        let _ = writeln!(body, r#"<rect x="{LEFT}" y="{y}" width="{length:.0}" height="15" fill="{colour}"/>"#);
        let _ = writeln!(body, r#"<text x="{:.0}" y="{base}">{ratio:.2}</text>"#, LEFT + length + 6.0);
        y += 18;
    }
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
<text x="10" y="22" font-size="14">Median throughput, relative to each workload's first row. Orange is this framework.</text>
{body}</svg>
"#,
        y + 10
    )
}
