//! A parsed schema. Types refer to each other by their place, so a recursive one is no special case.

use std::collections::HashMap;
use std::ops::Index;

use serde_json::Value;

use super::decimal::{MOST_DIGITS, Scale};
use crate::schema::definition::Sources;

/// A type's place in its graph.
pub(super) type Key = usize;

pub(super) struct Graph {
    nodes: Vec<Node>,
    pub(super) root: Key,
}

pub(super) struct Node {
    pub(super) kind: Kind,
    pub(super) logical: Option<Logical>,
}

pub(super) enum Kind {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Bytes,
    String,
    Array(Key),
    Map(Key),
    Union(Vec<Key>),
    Record(Record),
    Enum(Enum),
    Fixed(Name, usize),
}

#[derive(PartialEq, derive_more::Display)]
pub(super) enum Logical {
    #[display("decimal with scale {scale}")]
    Decimal { precision: usize, scale: Scale },
    #[display("big-decimal")]
    BigDecimal,
    #[display("duration")]
    Duration,
    /// In a `fixed`. One in a string is that string.
    #[display("uuid")]
    Uuid,
    /// It is read and written as the type below it.
    #[display("{_0}")]
    Other(String),
}

pub(super) struct Name {
    pub(super) full: String,
    pub(super) aliases: Vec<String>,
}

pub(super) struct Record {
    pub(super) name: Name,
    pub(super) fields: Vec<Field>,
}

pub(super) struct Field {
    pub(super) name: String,
    pub(super) aliases: Vec<String>,
    pub(super) key: Key,
    pub(super) default: Option<Value>,
}

pub(super) struct Enum {
    pub(super) name: Name,
    pub(super) symbols: Vec<String>,
    pub(super) default: Option<String>,
}

pub(super) fn without_namespace(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

impl Kind {
    pub(super) fn name(&self) -> Option<&Name> {
        match self {
            Self::Record(Record { name, .. }) | Self::Enum(Enum { name, .. }) | Self::Fixed(name, _) => Some(name),
            _ => None,
        }
    }

    fn word(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Boolean => "boolean",
            Self::Int => "int",
            Self::Long => "long",
            Self::Float => "float",
            Self::Double => "double",
            Self::Bytes => "bytes",
            Self::String => "string",
            Self::Array(_) => "array",
            Self::Map(_) => "map",
            Self::Union(_) => "union",
            Self::Record(_) => "record",
            Self::Enum(_) => "enum",
            Self::Fixed(..) => "fixed",
        }
    }

    /// Whether a Rust type or variant of this name stands for it in a union.
    pub(super) fn is_called(&self, label: &str) -> bool {
        let is_its = |name: &Name| name.full == label || without_namespace(&name.full) == label;
        self.name().map_or_else(|| self.word().eq_ignore_ascii_case(label), is_its)
    }
}

impl std::fmt::Display for Node {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.logical {
            Some(decimal @ Logical::Decimal { .. }) => return write!(f, "{decimal}"),
            Some(logical) => write!(f, "{logical} ")?,
            None => {}
        }
        f.write_str(self.kind.word())?;
        self.kind.name().map_or(Ok(()), |name| write!(f, " {}", name.full))
    }
}

impl Index<Key> for Graph {
    type Output = Node;

    #[inline]
    fn index(&self, key: Key) -> &Node {
        &self.nodes[key]
    }
}

impl Graph {
    /// It recurses only as deep as the JSON nests, which that parser limits.
    pub(super) fn parse(sources: &Sources) -> Result<Self, String> {
        let mut parser = Parser::default();
        let mut parse =
            |text: &String| parser.node(&serde_json::from_str(text).map_err(|error| error.to_string())?, "");
        let root = parse(&sources.text)?;
        sources.references.values().try_for_each(|text| parse(text).map(drop))?;

        let Parser { mut nodes, defined, mentions } = parser;
        let mut places = Vec::from_iter(0..nodes.len());
        for (key, [in_namespace, as_written]) in mentions {
            let found = defined.get(&in_namespace).or(defined.get(&as_written));
            places[key] = *found.ok_or_else(|| format!("it uses the type {in_namespace}, and doesn't define it"))?;
        }
        let follow = |key: &mut Key| *key = places[*key];
        for node in &mut nodes {
            match &mut node.kind {
                Kind::Array(key) | Kind::Map(key) => follow(key),
                Kind::Union(branches) => branches.iter_mut().for_each(follow),
                Kind::Record(record) => record.fields.iter_mut().for_each(|field| follow(&mut field.key)),
                _ => {}
            }
        }
        Ok(Self { nodes, root: places[root] })
    }
}

#[derive(Default)]
struct Parser {
    nodes: Vec<Node>,
    defined: HashMap<String, Key>,
    /// Placeholders for uses of a name, with the full names that it may mean.
    mentions: Vec<(Key, [String; 2])>,
}

fn full_name(name: &str, namespace: &str) -> String {
    let full = if name.contains('.') { name.to_owned() } else { format!("{namespace}.{name}") };
    full.trim_start_matches('.').to_owned()
}

fn texts(list: &Value) -> Vec<String> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).map(str::to_owned).collect()
}

fn number(value: &Value) -> Option<usize> {
    value.as_u64().or_else(|| value.as_str()?.parse().ok())?.try_into().ok()
}

/// The specification says to ignore one that is invalid.
fn logical(definition: &Value, kind: &Kind) -> Option<Logical> {
    Some(match (definition["logicalType"].as_str()?, kind) {
        ("decimal", Kind::Bytes | Kind::Fixed(..)) => {
            let (precision, scale) = (number(&definition["precision"])?, number(&definition["scale"]).unwrap_or(0));
            (scale <= precision.min(MOST_DIGITS)).then_some(Logical::Decimal { precision, scale: scale as Scale })?
        }
        ("big-decimal", Kind::Bytes) => Logical::BigDecimal,
        ("duration", Kind::Fixed(_, 12)) => Logical::Duration,
        ("uuid", Kind::Fixed(_, 16)) => Logical::Uuid,
        (other, Kind::Int | Kind::Long) => Logical::Other(other.to_owned()),
        _ => return None,
    })
}

impl Parser {
    fn add(&mut self, kind: Kind, logical: Option<Logical>) -> Key {
        self.nodes.push(Node { kind, logical });
        self.nodes.len() - 1
    }

    fn node(&mut self, schema: &Value, namespace: &str) -> Result<Key, String> {
        if let Value::Array(branches) = schema {
            let branches = branches.iter().map(|branch| self.node(branch, namespace)).collect::<Result<Vec<_>, _>>()?;
            if branches.iter().any(|key| matches!(self.nodes[*key].kind, Kind::Union(_))) {
                return Err("a union is directly inside another".into());
            }
            return Ok(self.add(Kind::Union(branches), None));
        }
        let word = match (schema, &schema["type"]) {
            (Value::String(word), _) | (_, Value::String(word)) => word.as_str(),
            (_, inner @ (Value::Array(_) | Value::Object(_))) => return self.node(inner, namespace),
            _ => return Err("a type is missing, or is no name, object or list".into()),
        };
        let kind = match word {
            "null" => Kind::Null,
            "boolean" => Kind::Boolean,
            "int" => Kind::Int,
            "long" => Kind::Long,
            "float" => Kind::Float,
            "double" => Kind::Double,
            "bytes" => Kind::Bytes,
            "string" => Kind::String,
            "array" if schema.is_object() => Kind::Array(self.node(&schema["items"], namespace)?),
            "map" if schema.is_object() => Kind::Map(self.node(&schema["values"], namespace)?),
            "record" | "error" | "enum" | "fixed" if schema.is_object() => self.named(word, schema, namespace)?,
            name => {
                let key = self.add(Kind::Null, None);
                self.mentions.push((key, [full_name(name, namespace), name.to_owned()]));
                return Ok(key);
            }
        };
        let (name, logical) = (kind.name().map(|name| name.full.clone()), logical(schema, &kind));
        let key = self.add(kind, logical);
        name.into_iter().for_each(|name| _ = self.defined.entry(name).or_insert(key));
        Ok(key)
    }

    fn named(&mut self, word: &str, schema: &Value, namespace: &str) -> Result<Kind, String> {
        let name = schema["name"].as_str().ok_or_else(|| format!("a {word} has no name"))?;
        let full = full_name(name, schema["namespace"].as_str().unwrap_or(namespace));
        let lacks = |what| format!("the {word} {full} has no {what}");
        let name = Name { full: full.clone(), aliases: texts(&schema["aliases"]) };
        Ok(match word {
            "fixed" => Kind::Fixed(name, number(&schema["size"]).ok_or_else(|| lacks("size"))?),
            "enum" => {
                let symbols = texts(&schema["symbols"]);
                schema["symbols"]
                    .as_array()
                    .filter(|all| all.len() == symbols.len())
                    .ok_or_else(|| lacks("list of symbols"))?;
                Kind::Enum(Enum { name, symbols, default: schema["default"].as_str().map(str::to_owned) })
            }
            _ => {
                let namespace = full.rsplit_once('.').map_or("", |(namespace, _)| namespace);
                let field = |field: &Value| {
                    Ok(Field {
                        name: field["name"].as_str().ok_or_else(|| lacks("name for one of its fields"))?.to_owned(),
                        aliases: texts(&field["aliases"]),
                        key: self.node(&field["type"], namespace)?,
                        default: field.get("default").cloned(),
                    })
                };
                let fields = schema["fields"].as_array().ok_or_else(|| lacks("list of fields"))?;
                Kind::Record(Record { name, fields: fields.iter().map(field).collect::<Result<_, String>>()? })
            }
        })
    }
}
