//! Matches a writer's schema with a reader's, by the rules of Avro's specification.

use std::collections::HashMap;

use super::graph::{Enum, Graph, Key, Kind, Logical, Name, Node, Record, without_namespace};
use super::resolution::{Field, Number, Resolution, Step};
use super::write::write_default;

/// A writer's type, and the reader's type for it. Without one, it is only passed over.
type Pair = (Key, Option<Key>);

struct Planner<'a> {
    writer: &'a Graph,
    reader: &'a Graph,
    /// Each pair has the step of the same index, so a recursive type needs no recursion here.
    pairs: Vec<Pair>,
    indexes: HashMap<Pair, usize>,
}

impl Resolution {
    pub(super) fn between(writer: &Graph, reader: &Graph) -> Self {
        let mut planner = Planner { writer, reader, pairs: Vec::new(), indexes: HashMap::new() };
        planner.index_of((writer.root, Some(reader.root)));
        let mut steps = Vec::new();
        while let Some(&pair) = planner.pairs.get(steps.len()) {
            steps.push(planner.step(pair).unwrap_or_else(Step::Fail));
        }
        Self(steps)
    }
}

/// The same bytes would mean another time or amount.
fn has_other_unit(written: &Node, read: &Node) -> bool {
    match (&written.logical, &read.logical) {
        (Some(Logical::Decimal { scale: one, .. }), Some(Logical::Decimal { scale: other, .. })) => one != other,
        (Some(Logical::Other(one)), Some(Logical::Other(other))) => {
            one.trim_start_matches("local-") != other.trim_start_matches("local-")
        }
        (Some(one), Some(other)) => one != other,
        _ => false,
    }
}

fn is_promotion(written: &Kind, read: &Kind) -> bool {
    use Kind::{Bytes, Double, Float, Int, Long, String};
    matches!(
        (written, read),
        (Int, Long | Float | Double) | (Long, Float | Double) | (Float, Double) | (String, Bytes) | (Bytes, String)
    )
}

fn is_same_type(written: &Kind, read: &Kind) -> bool {
    let is_same_name = |(written, read): (&Name, &Name)| {
        read.aliases.iter().chain([&read.full]).any(|name| without_namespace(name) == without_namespace(&written.full))
    };
    std::mem::discriminant(written) == std::mem::discriminant(read)
        && written.name().zip(read.name()).is_none_or(is_same_name)
}

fn symbols(written: &Enum, read: &Enum) -> Step {
    let index_of =
        |symbol: &String| (0..).zip(&read.symbols).find(|(_, other)| *other == symbol).map(|(index, _)| index);
    let default = read.default.as_ref().and_then(index_of);
    let lacking = |symbol| format!("it has the symbol {symbol}, which this program's enum {} lacks", read.name.full);
    Step::Enum(
        written.symbols.iter().map(|symbol| index_of(symbol).or(default).ok_or_else(|| lacking(symbol))).collect(),
    )
}

impl Planner<'_> {
    fn index_of(&mut self, pair: Pair) -> usize {
        *self.indexes.entry(pair).or_insert_with(|| {
            self.pairs.push(pair);
            self.pairs.len() - 1
        })
    }

    fn step(&mut self, (from, to): Pair) -> Result<Step, String> {
        let (writer, reader) = (self.writer, self.reader);
        let (written, read) = (&writer[from], to.map_or(&writer[from], |to| &reader[to]));
        let mismatch = || format!("it has a {written} where this program's schema has a {read}");
        let mut inner = |from, inner| self.index_of((from, to.and(Some(inner))));
        Ok(match (&written.kind, &read.kind) {
            (Kind::Union(branches), _) => {
                Step::FromUnion(branches.iter().map(|branch| self.index_of((*branch, to))).collect())
            }
            (Kind::Array(items), Kind::Array(other)) => Step::Array(inner(*items, *other)),
            (Kind::Map(values), Kind::Map(other)) => Step::Map(inner(*values, *other)),
            (kind, Kind::Union(branches)) => {
                let find = |fits: &dyn Fn(&Kind) -> bool| (0..).zip(branches).find(|(_, it)| fits(&reader[**it].kind));
                let full_name = |kind: &Kind| kind.name().map(|name| name.full.clone());
                let (index, branch) = find(&|other| is_same_type(kind, other) && full_name(kind) == full_name(other))
                    .or_else(|| find(&|other| is_same_type(kind, other)))
                    .or_else(|| find(&|other| is_promotion(kind, other)))
                    .ok_or_else(|| format!("it has a {written}, which this program's union lacks"))?;
                Step::IntoUnion(index, self.index_of((from, Some(*branch))))
            }
            (one, other) if !(is_same_type(one, other) || is_promotion(one, other)) => return Err(mismatch()),
            _ if has_other_unit(written, read) => return Err(mismatch()),
            (Kind::Record(record), Kind::Record(other)) => self.record(record, to.and(Some(other)))?,
            (Kind::Enum(_), _) if to.is_none() => Step::Long(Number::Long),
            (Kind::Enum(written), Kind::Enum(read)) => symbols(written, read),
            (Kind::Fixed(_, size), Kind::Fixed(_, other)) if size == other => Step::Copy(*size),
            (Kind::Null, _) => Step::Copy(0),
            (Kind::Boolean, _) => Step::Copy(1),
            (Kind::Float, Kind::Float) => Step::Copy(4),
            (Kind::Double, _) => Step::Copy(8),
            (Kind::Bytes | Kind::String, _) => Step::Bytes,
            (Kind::Int | Kind::Long, Kind::Float) => Step::Long(Number::Float),
            (Kind::Int | Kind::Long, Kind::Double) => Step::Long(Number::Double),
            (Kind::Int | Kind::Long, _) => Step::Long(Number::Long),
            (Kind::Float, _) => Step::FloatToDouble,
            _ => return Err(mismatch()),
        })
    }

    fn record(&mut self, written: &Record, read: Option<&Record>) -> Result<Step, String> {
        let (wanted, mut fields, mut places) = (read.map_or(&[][..], |read| &read.fields), Vec::new(), Vec::new());
        let is_written = |name: &str| written.fields.iter().any(|field| field.name == name);
        for field in &written.fields {
            let free = (0..wanted.len()).filter(|place| !places.contains(place));
            let is_renamed =
                |place: &usize| wanted[*place].aliases.contains(&field.name) && !is_written(&wanted[*place].name);
            let by_name =
                wanted.iter().position(|other| other.name == field.name).filter(|place| !places.contains(place));
            let place = by_name.or_else(|| free.clone().find(is_renamed));
            let step = self.index_of((field.key, place.map(|place| wanted[place].key)));
            fields.push(if place.is_some() { Field::Keep(field.name.clone(), step) } else { Field::Drop(step) });
            places.extend(place);
        }
        for (place, field) in Vec::from_iter(wanted.iter().enumerate().filter(|(place, _)| !places.contains(place))) {
            let (mut data, name) = (Vec::new(), &field.name);
            let default = field.default.as_ref().ok_or_else(|| {
                format!("it lacks the field {name}, and this program's schema has no default for that")
            })?;
            write_default(self.reader, field.key, default, &mut data).ok_or_else(|| {
                format!("it lacks the field {name}, whose default in this program's schema doesn't fit its type")
            })?;
            fields.push(Field::Default(data));
            places.push(place);
        }
        let mut order = Vec::from_iter(0..places.len());
        order.sort_by_key(|kept| places[*kept]);
        Ok(Step::Record { fields, order: Some(order).filter(|_| !places.is_sorted()) })
    }
}
