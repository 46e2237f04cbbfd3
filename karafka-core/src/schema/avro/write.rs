//! Writes a value, or a default, as its schema wants it. No error quotes a value.

use std::cell::Cell;

use serde_json::Value;

use super::decimal::Decimal;
use super::graph::{Graph, Key, Kind, Logical, Node, Record};
use super::tree::Tree;
use super::wire::{write_bytes, write_long};
use crate::schema::codec::MOST_DEPTH;

/// The most values in one default. Those of nested records multiply.
const MOST_DEFAULTS: usize = 100_000;

/// The most that may fail in one value. Those of nested unions multiply.
const MOST_TRIES: usize = 10_000_000;

/// Only the innermost field is named.
pub(super) fn in_field(name: &str, why: String) -> String {
    if why.starts_with("in the field") { why } else { format!("in the field {name}, {why}") }
}

/// A schema, and how many more branches of unions may be tried in vain.
struct Writer<'a> {
    graph: &'a Graph,
    tries_left: Cell<usize>,
}

pub(super) fn write_root(graph: &Graph, value: &Tree, out: &mut Vec<u8>) -> Result<(), String> {
    write(&Writer { graph, tries_left: MOST_TRIES.into() }, graph.root, value, out)
}

fn write(writer: &Writer<'_>, key: Key, value: &Tree, out: &mut Vec<u8>) -> Result<(), String> {
    let node = &writer.graph[key];
    let misfit = || format!("the value is no {node}");
    match (&node.kind, value) {
        (Kind::Union(branches), _) => return write_branch(writer, branches, value, out),
        (Kind::Record(record), Tree::Named(_, content)) if matches!(**content, Tree::Null) => {
            write_record(writer, record, &[], out)?
        }
        (_, Tree::Named(_, content)) => return write(writer, key, content, out),
        (Kind::Null, Tree::Null) => {}
        (Kind::Null, Tree::Symbol(name)) if node.kind.is_called(name) => {}
        (Kind::Boolean, Tree::Boolean(flag)) => out.push((*flag).into()),
        (Kind::Int, Tree::Integer(number)) => write_long(i32::try_from(*number).map_err(|_| misfit())?.into(), out),
        (Kind::Long, Tree::Integer(number)) => write_long((*number).try_into().map_err(|_| misfit())?, out),
        (Kind::Float, _) => out.extend((float(value).ok_or_else(misfit)? as f32).to_le_bytes()),
        (Kind::Double, _) => out.extend(float(value).ok_or_else(misfit)?.to_le_bytes()),
        (Kind::String, _) => write_bytes(text(value).ok_or_else(misfit)?.as_bytes(), out),
        (Kind::Enum(it), _) => {
            let index = it.symbols.iter().position(|symbol| text(value) == Some(symbol));
            write_long(index.ok_or_else(|| format!("the value is no symbol of the {node}"))? as i64, out);
        }
        (Kind::Bytes, _) => write_bytes(&bytes(node, value, 0).ok_or_else(misfit)?, out),
        (Kind::Fixed(_, size), _) => {
            out.extend(bytes(node, value, *size).filter(|it| it.len() == *size).ok_or_else(misfit)?)
        }
        (Kind::Array(key), Tree::List(items)) => block(items, out, |item, out| write(writer, *key, item, out))?,
        (Kind::Map(key), Tree::Map(items)) => block(items, out, |(name, item), out| {
            write_bytes(name.as_bytes(), out);
            write(writer, *key, item, out)
        })?,
        (Kind::Record(record), Tree::Map(fields)) => write_record(writer, record, fields, out)?,
        (Kind::Record(record), Tree::Symbol(name)) if node.kind.is_called(name) => {
            write_record(writer, record, &[], out)?
        }
        _ => return Err(misfit()),
    }
    Ok(())
}

fn block<T, E>(
    items: &[T],
    out: &mut Vec<u8>,
    mut write: impl FnMut(&T, &mut Vec<u8>) -> Result<(), E>,
) -> Result<(), E> {
    if !items.is_empty() {
        write_long(items.len() as i64, out);
    }
    items.iter().try_for_each(|item| write(item, out)).map(|()| out.push(0))
}

fn float(value: &Tree) -> Option<f64> {
    match *value {
        Tree::Integer(number) => Some(number as f64),
        Tree::Float(number) => Some(number.into()),
        Tree::Double(number) => Some(number),
        _ => None,
    }
}

fn text(value: &Tree) -> Option<&str> {
    match value {
        Tree::Text(text) => Some(text),
        Tree::Symbol(symbol) => Some(symbol),
        _ => None,
    }
}

fn integers<T: TryFrom<i128>>(items: &[Tree]) -> Option<Vec<T>> {
    items.iter().map(|item| if let Tree::Integer(number) = item { (*number).try_into().ok() } else { None }).collect()
}

fn decimal(value: &Tree) -> Option<Decimal> {
    let text = match value {
        Tree::Integer(number) => number.to_string(),
        Tree::Float(number) => number.to_string(),
        Tree::Double(number) => number.to_string(),
        _ => text(value)?.to_owned(),
    };
    Decimal::parse(&text).ok()
}

/// The content of a `bytes`, or of a `fixed` of this size.
fn bytes(node: &Node, value: &Tree, size: usize) -> Option<Vec<u8>> {
    Some(match (&node.logical, value) {
        (_, Tree::Bytes(bytes)) => bytes.clone(),
        (Some(Logical::Decimal { precision, scale }), _) => {
            decimal(value)?.with_scale(*scale, *precision)?.to_bytes(size.min(super::decimal::MOST_DIGITS))
        }
        (Some(Logical::BigDecimal), _) => {
            let (decimal, mut parts) = (decimal(value)?, Vec::new());
            write_bytes(&decimal.to_bytes(0), &mut parts);
            write_long(decimal.scale, &mut parts);
            parts
        }
        (Some(Logical::Uuid), Tree::Text(text)) => {
            let hex = Some(text.replace('-', "")).filter(|hex| hex.len() == 32 && !hex.starts_with('+'))?;
            u128::from_str_radix(&hex, 16).ok()?.to_be_bytes().into()
        }
        (Some(Logical::Duration), Tree::List(parts)) => {
            integers(parts)?.into_iter().flat_map(u32::to_le_bytes).collect()
        }
        (_, Tree::List(items)) => integers(items)?,
        (_, Tree::Text(text)) => text.as_bytes().into(),
        _ => return None,
    })
}

/// How well a branch suits a value. The lowest is tried first, and those that are equal in the schema's order.
fn rank(kind: &Kind, value: &Tree) -> usize {
    match (kind, value) {
        (Kind::Enum(it), Tree::Symbol(name)) if it.symbols.iter().any(|symbol| symbol == name) => 0,
        (_, Tree::Named(name, _)) if kind.is_called(name) => 0,
        (_, Tree::Symbol(name)) if kind.is_called(name) => 1,
        (_, Tree::Named(_, content)) => 1 + rank(kind, content),
        (Kind::Int | Kind::Long, Tree::Integer(_))
        | (Kind::Float, Tree::Float(_))
        | (Kind::Double, Tree::Double(_))
        | (Kind::String, Tree::Text(_))
        | (Kind::Array(_), Tree::List(_))
        | (Kind::Record(_), Tree::Map(_)) => 1,
        (Kind::Float | Kind::Null, _) => 3,
        _ => 2,
    }
}

fn write_branch(writer: &Writer<'_>, branches: &[Key], value: &Tree, out: &mut Vec<u8>) -> Result<(), String> {
    let (mut order, start, mut first_error) = (Vec::from_iter((0..).zip(branches)), out.len(), None);
    order.sort_by_key(|(_, key)| rank(&writer.graph[**key].kind, value));
    for (index, key) in order {
        write_long(index, out);
        let Err(error) = write(writer, *key, value, out) else { return Ok(()) };
        // Another record with the same fields would be read back as another variant.
        if matches!(value, Tree::Named(..)) && rank(&writer.graph[*key].kind, value) == 0 {
            return Err(error);
        }
        let tries_left = writer.tries_left.get().checked_sub(1).ok_or("too many branches of its unions look alike")?;
        writer.tries_left.set(tries_left);
        first_error.get_or_insert(error);
        out.truncate(start);
    }
    Err(first_error.unwrap_or_else(|| "its union has no branches".into()))
}

fn write_record(
    writer: &Writer<'_>,
    record: &Record,
    given: &[(std::borrow::Cow<'_, str>, Tree)],
    out: &mut Vec<u8>,
) -> Result<(), String> {
    // This comes first, so that a union's wrong branch is left before its fields are written.
    for (place, (name, value)) in given.iter().enumerate() {
        let mut fields = record.fields.get(place).into_iter().chain(&record.fields);
        if !matches!(value, Tree::Null) && !fields.any(|field| field.name == *name) {
            return Err(format!("the record {} has no field {name:.100}", record.name.full));
        }
    }
    for (place, field) in record.fields.iter().enumerate() {
        let found = given.get(place).into_iter().chain(given).find(|(name, _)| *name == field.name);
        let written = match (found, &field.default) {
            (Some((_, value)), _) => write(writer, field.key, value, out),
            (None, Some(default)) => {
                write_default(writer.graph, field.key, default, out).ok_or_else(|| "the default doesn't fit".into())
            }
            (None, None) => {
                write(writer, field.key, &Tree::Null, out).map_err(|_| "there is no value, and no default".into())
            }
        };
        written.map_err(|why| in_field(&field.name, why))?;
    }
    Ok(())
}

/// Appends a default as data. `None` if it doesn't fit its type.
pub(super) fn write_default(graph: &Graph, key: Key, value: &Value, out: &mut Vec<u8>) -> Option<()> {
    Defaults { graph, values_left: MOST_DEFAULTS }.write(key, value, out, 0)
}

struct Defaults<'a> {
    graph: &'a Graph,
    values_left: usize,
}

impl Defaults<'_> {
    fn write(&mut self, key: Key, value: &Value, out: &mut Vec<u8>, depth: usize) -> Option<()> {
        self.values_left = self.values_left.checked_sub(1).filter(|_| depth <= MOST_DEPTH)?;
        let graph = self.graph;
        let mut inner = |key, value: &Value, out: &mut Vec<u8>| self.write(key, value, out, depth + 1).ok_or(());
        // JSON has no number for NaN or Infinity.
        let float = || value.as_f64().or_else(|| value.as_str()?.parse().ok());
        // Bytes are written as the characters from 0 to 255.
        let bytes = || value.as_str()?.chars().map(|c| u8::try_from(c).ok()).collect::<Option<Vec<_>>>();
        match &graph[key].kind {
            Kind::Null => value.as_null()?,
            Kind::Boolean => out.push(value.as_bool()?.into()),
            Kind::Int | Kind::Long => write_long(value.as_i64()?, out),
            Kind::Float => out.extend((float()? as f32).to_le_bytes()),
            Kind::Double => out.extend(float()?.to_le_bytes()),
            Kind::String => write_bytes(value.as_str()?.as_bytes(), out),
            Kind::Bytes => write_bytes(&bytes()?, out),
            Kind::Fixed(_, size) => out.extend(bytes().filter(|bytes| bytes.len() == *size)?),
            Kind::Enum(it) => write_long(it.symbols.iter().position(|symbol| value == symbol)? as i64, out),
            Kind::Array(key) => block(value.as_array()?, out, |item, out| inner(*key, item, out)).ok()?,
            Kind::Map(key) => {
                let item = |(name, item): &(&String, &Value), out: &mut Vec<u8>| {
                    write_bytes(name.as_bytes(), out);
                    inner(*key, item, out)
                };
                block(&Vec::from_iter(value.as_object()?), out, item).ok()?;
            }
            Kind::Record(record) => {
                let given = value.as_object()?;
                for field in &record.fields {
                    inner(field.key, given.get(&field.name).or(field.default.as_ref())?, out).ok()?;
                }
            }
            Kind::Union(branches) => {
                let start = out.len();
                (0..).zip(branches).find_map(|(index, branch)| {
                    out.truncate(start);
                    write_long(index, out);
                    inner(*branch, value, out).ok()
                })?;
            }
        }
        Some(())
    }
}
