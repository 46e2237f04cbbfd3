//! Matches a writer's schema with a reader's, by the rules of Avro's specification.

use std::collections::HashMap;

use serde_avro_fast::schema::{Enum, LogicalType, Name, Record, RegularType, SchemaKey, SchemaNode};

use super::Avro;
use super::annotations::{aliases, write_default};
use super::resolution::{Field, Number, Resolution, Step};

/// A writer's type, and the reader's type for it. Without one, it stays as it is.
type Pair = (SchemaKey, Option<SchemaKey>);

struct Planner<'a> {
    writer: &'a Avro,
    reader: &'a Avro,
    /// Each pair has the step of the same index, so a recursive type needs no recursion here.
    pairs: Vec<Pair>,
    indexes: HashMap<Pair, usize>,
}

impl Resolution {
    /// Without a reader, it only checks the data.
    pub(super) fn between(writer: &Avro, reader: Option<&Avro>) -> Self {
        let mut planner =
            Planner { writer, reader: reader.unwrap_or(writer), pairs: Vec::new(), indexes: HashMap::new() };
        planner.index_of((SchemaKey::root(), reader.map(|_| SchemaKey::root())));
        let mut steps = Vec::new();
        while let Some(&pair) = planner.pairs.get(steps.len()) {
            steps.push(planner.step(pair).unwrap_or_else(Step::Fail));
        }
        Self(steps)
    }
}

fn describe(node: &SchemaNode) -> String {
    let kind = format!("{:?}", node.type_).split('(').next().unwrap_or_default().to_lowercase();
    let named = node.type_.name().map_or(kind.clone(), |name| format!("{kind} {}", name.fully_qualified_name()));
    match &node.logical_type {
        Some(LogicalType::Decimal(decimal)) => format!("decimal with scale {}", decimal.scale),
        Some(logical) => format!("{} {named}", logical.as_str()),
        None => named,
    }
}

/// The same number would mean another time or amount.
fn has_other_unit(written: &SchemaNode, read: &SchemaNode) -> bool {
    match (&written.logical_type, &read.logical_type) {
        (Some(LogicalType::Decimal(one)), Some(LogicalType::Decimal(other))) => one.scale != other.scale,
        (Some(one), Some(other)) => one.as_str().rsplit('-').next() != other.as_str().rsplit('-').next(),
        _ => false,
    }
}

fn is_promotion(written: &RegularType, read: &RegularType) -> bool {
    use RegularType::{Bytes, Double, Float, Int, Long, String};
    matches!(
        (written, read),
        (Int, Long | Float | Double) | (Long, Float | Double) | (Float, Double) | (String, Bytes) | (Bytes, String)
    )
}

impl Planner<'_> {
    fn index_of(&mut self, pair: Pair) -> usize {
        *self.indexes.entry(pair).or_insert_with(|| {
            self.pairs.push(pair);
            self.pairs.len() - 1
        })
    }

    fn is_same_name(&self, written: &Name, read: &Name) -> bool {
        let is_alias = |alias: &str| alias.rsplit('.').next() == Some(written.name());
        written.name() == read.name() || aliases(self.reader.annotations.named(read)).any(is_alias)
    }

    fn is_same_type(&self, written: &RegularType, read: &RegularType) -> bool {
        std::mem::discriminant(written) == std::mem::discriminant(read)
            && written.name().zip(read.name()).is_none_or(|(written, read)| self.is_same_name(written, read))
    }

    fn step(&mut self, (from, to): Pair) -> Result<Step, String> {
        use RegularType as Type;

        let (writer, reader) = (self.writer, self.reader);
        let (written, read) = (&writer.graph[from], to.map_or(&writer.graph[from], |to| &reader.graph[to]));
        let mismatch =
            || format!("it has a {} where this program's schema has a {}", describe(written), describe(read));
        let mut inner = |from, inner| self.index_of((from, to.and(Some(inner))));
        Ok(match (&written.type_, &read.type_) {
            (Type::Union(union), _) => {
                let branches = union.variants.iter().map(|branch| self.index_of((*branch, to))).collect();
                Step::FromUnion { branches, keeps_index: to.is_none() }
            }
            (Type::Array(array), Type::Array(other)) => Step::Array(inner(array.items, other.items)),
            (Type::Map(map), Type::Map(other)) => Step::Map(inner(map.values, other.values)),
            (kind, Type::Union(union)) => {
                let find = |fits: &dyn Fn(&Type) -> bool| {
                    (0..).zip(&union.variants).find(|(_, it)| fits(&reader.graph[**it].type_))
                };
                let full_name = |kind: &Type| kind.name().map(|name| name.fully_qualified_name().to_owned());
                let (index, branch) =
                    find(&|other| self.is_same_type(kind, other) && full_name(kind) == full_name(other))
                        .or_else(|| find(&|other| self.is_same_type(kind, other)))
                        .or_else(|| find(&|other| is_promotion(kind, other)))
                        .ok_or_else(|| format!("it has a {}, which this program's union lacks", describe(written)))?;
                Step::IntoUnion(index, self.index_of((from, Some(*branch))))
            }
            (one, other) if !(self.is_same_type(one, other) || is_promotion(one, other)) => return Err(mismatch()),
            _ if has_other_unit(written, read) => return Err(mismatch()),
            (Type::Record(record), Type::Record(other)) => self.record(record, to.and(Some(other)))?,
            (Type::Enum(written), Type::Enum(read)) => self.symbols(written, read),
            (Type::Fixed(fixed), Type::Fixed(other)) if fixed.size == other.size => Step::Copy(fixed.size),
            (Type::Null, _) => Step::Copy(0),
            (Type::Boolean, _) => Step::Copy(1),
            (Type::Float, Type::Float) => Step::Copy(4),
            (Type::Double, _) => Step::Copy(8),
            (Type::Bytes | Type::String, _) => Step::Bytes,
            (Type::Int | Type::Long, Type::Float) => Step::Long(Number::Float),
            (Type::Int | Type::Long, Type::Double) => Step::Long(Number::Double),
            (Type::Int | Type::Long, _) => Step::Long(Number::Long),
            (Type::Float, _) => Step::FloatToDouble,
            _ => return Err(mismatch()),
        })
    }

    fn symbols(&self, written: &Enum, read: &Enum) -> Step {
        let index_of =
            |symbol: &str| (0..).zip(&read.symbols).find(|(_, other)| *other == symbol).map(|(index, _)| index);
        let default = self.reader.annotations.named(&read.name)["default"].as_str().and_then(index_of);
        let lacking =
            |symbol| format!("it has the symbol {symbol}, which this program's enum {} lacks", read.name.name());
        Step::Enum(
            written.symbols.iter().map(|symbol| index_of(symbol).or(default).ok_or_else(|| lacking(symbol))).collect(),
        )
    }

    fn record(&mut self, written: &Record, read: Option<&Record>) -> Result<Step, String> {
        let Some(read) = read else {
            let fields =
                written.fields.iter().map(|field| Field::Keep(field.name.clone(), self.index_of((field.type_, None))));
            return Ok(Step::Record { fields: fields.collect(), order: None });
        };
        let (reader, mut fields, mut places) = (self.reader, Vec::new(), Vec::new());
        let notes = |place| reader.annotations.field(&read.name, place);
        let is_written = |name: &str| written.fields.iter().any(|field| field.name == name);
        for field in &written.fields {
            let is_renamed = |place: &usize| {
                !is_written(&read.fields[*place].name) && aliases(notes(*place)).any(|it| it == field.name)
            };
            let place = read.fields.iter().position(|other| other.name == field.name);
            let place =
                place.or_else(|| (0..read.fields.len()).filter(is_renamed).find(|place| !places.contains(place)));
            let step = self.index_of((field.type_, place.map(|place| read.fields[place].type_)));
            fields.push(if place.is_some() { Field::Keep(field.name.clone(), step) } else { Field::Drop(step) });
            places.extend(place);
        }
        for (place, field) in
            Vec::from_iter(read.fields.iter().enumerate().filter(|(place, _)| !places.contains(place)))
        {
            let (mut data, name) = (Vec::new(), &field.name);
            let default = notes(place).get("default");
            let default = default.ok_or_else(|| {
                format!("it lacks the field {name}, and this program's schema has no default for that")
            })?;
            write_default(reader, field.type_, default, &mut data, 0).ok_or_else(|| {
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
