//! Gives a datum to serde, as its schema describes it.

use serde::de::value::{BorrowedStrDeserializer, Error, SeqDeserializer, StrDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, Error as _, Visitor};

use super::decimal::Decimal;
use super::graph::{Field, Graph, Key, Kind, Logical, Node};
use super::wire::Input;
use crate::schema::codec::MOST_DEPTH;

#[inline]
pub(super) fn read<T: DeserializeOwned>(graph: &Graph, data: &[u8]) -> Result<T, String> {
    let mut reader = Reader { graph, input: Input::new(data), is_one_of_several: false };
    let root = Datum { node: &graph[graph.root], reader: &mut reader, depth: 0 };
    let value = T::deserialize(root).map_err(|error| error.to_string())?;
    reader.input.end().map(|()| value)
}

struct Reader<'de> {
    graph: &'de Graph,
    input: Input<'de>,
    /// The next value is a branch of a union that is more than an optional value.
    is_one_of_several: bool,
}

/// The next value in the input. It has only whole words, since copying a narrower field stalls the CPU for each value.
struct Datum<'a, 'de> {
    reader: &'a mut Reader<'de>,
    node: &'de Node,
    depth: usize,
}

#[inline(always)]
fn valid<T>(result: Result<T, &'static str>) -> Result<T, Error> {
    result.map_err(invalid)
}

#[cold]
fn invalid(why: &str) -> Error {
    Error::custom(why)
}

#[cold]
fn too_deep() -> Error {
    Error::custom(format_args!("it nests more than {MOST_DEPTH} deep"))
}

impl<'de> Reader<'de> {
    fn choose(&mut self, branches: &[Key]) -> Result<&'de Node, Error> {
        let graph = self.graph;
        let is_optional = branches.len() == 2 && branches.iter().any(|key| matches!(graph[*key].kind, Kind::Null));
        self.is_one_of_several = !is_optional;
        Ok(&graph[*valid(self.input.choice(branches))?])
    }
}

impl<'de> Datum<'_, 'de> {
    #[inline(always)]
    fn inner(&mut self, key: Key, name: &str) -> Result<Datum<'_, 'de>, Error> {
        if self.depth >= MOST_DEPTH {
            return Err(too_deep());
        }
        valid(self.reader.input.count(name))?;
        self.reader.is_one_of_several = false;
        Ok(Datum { node: &self.reader.graph[key], reader: self.reader, depth: self.depth + 1 })
    }

    /// Reads which branch it is, if it is a union.
    #[inline(always)]
    fn branch(mut self) -> Result<Self, Error> {
        if let Kind::Union(branches) = &self.node.kind {
            self.node = self.reader.choose(branches)?;
        }
        Ok(self)
    }

    /// The content of a `bytes`, a `string` or a `fixed`.
    #[inline]
    fn bytes(&mut self) -> Result<&'de [u8], Error> {
        valid(if let Kind::Fixed(_, size) = self.node.kind {
            self.reader.input.take(size)
        } else {
            self.reader.input.bytes()
        })
    }

    #[inline]
    fn text(&mut self) -> Result<&'de str, Error> {
        let Kind::Enum(it) = &self.node.kind else { return utf8(self.bytes()?) };
        let symbol = valid(self.reader.input.choice(&it.symbols))?;
        valid(self.reader.input.count(symbol)).map(|()| symbol.as_str())
    }

    fn peek_text(&mut self) -> Result<&'de str, Error> {
        let (before, text) = (self.reader.input.clone(), self.text());
        self.reader.input = before;
        text
    }

    fn has_bytes(&self) -> bool {
        matches!(self.node.kind, Kind::Bytes | Kind::String | Kind::Fixed(..))
    }

    /// Reads it, if it is a decimal.
    #[inline]
    fn decimal(&mut self) -> Result<Option<String>, Error> {
        let (bytes, scale) = match self.node.logical {
            Some(Logical::Decimal { scale, .. }) => (self.bytes()?, scale),
            Some(Logical::BigDecimal) => {
                let mut parts = Input::new(self.bytes()?);
                (valid(parts.bytes())?, valid(parts.long())?)
            }
            _ => return Ok(None),
        };
        let text = valid(Decimal::from_bytes(bytes, scale))?.to_string();
        valid(self.reader.input.count(&text)).map(|()| Some(text))
    }

    fn visit_bytes<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        if let Some(decimal) = self.decimal()? {
            return visitor.visit_string(decimal);
        }
        let bytes = self.bytes()?;
        match self.node.logical {
            Some(Logical::Uuid) => {
                let hex = String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
                visitor.visit_string([0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-"))
            }
            Some(Logical::Duration) => {
                let parts = bytes.as_chunks().0.iter().map(|part| u32::from_le_bytes(*part));
                SeqDeserializer::new(parts).deserialize_any(visitor)
            }
            // JSON's values take no bytes, and a `Vec<u8>` asks for a list.
            _ => SeqDeserializer::new(bytes.iter().copied()).deserialize_any(visitor),
        }
    }
}

#[inline]
fn utf8(bytes: &[u8]) -> Result<&str, Error> {
    str::from_utf8(bytes).map_err(|_| Error::custom("a string is not UTF-8"))
}

macro_rules! numbers {
    ($visit:ident: $($method:ident)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            let mut this = self.branch()?;
            let decimal = if this.node.logical.is_some() { this.decimal()? } else { None };
            let Some(text) = decimal else { return this.deserialize_any(visitor) };
            let text = if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { &text };
            visitor.$visit(text.parse().map_err(|_| Error::custom("a decimal doesn't fit this program's number"))?)
        }
    )*};
}

macro_rules! forward {
    ($to:ident: $($method:ident)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.$to(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for Datum<'_, 'de> {
    type Error = Error;

    #[inline]
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut this = self.branch()?;
        let input = &mut this.reader.input;
        match &this.node.kind {
            Kind::Null | Kind::Union(_) => visitor.visit_unit(),
            Kind::Boolean => match valid(input.array())? {
                [byte @ (0 | 1)] => visitor.visit_bool(byte == 1),
                _ => Err(Error::custom("a boolean is neither 0 nor 1")),
            },
            Kind::Int => {
                visitor.visit_i32(valid(valid(input.long())?.try_into().map_err(|_| "an int has more than 32 bits"))?)
            }
            Kind::Long => visitor.visit_i64(valid(input.long())?),
            Kind::Float => visitor.visit_f32(f32::from_le_bytes(valid(input.array())?)),
            Kind::Double => visitor.visit_f64(f64::from_le_bytes(valid(input.array())?)),
            Kind::String | Kind::Enum(_) => visitor.visit_borrowed_str(this.text()?),
            Kind::Bytes | Kind::Fixed(..) => this.visit_bytes(visitor),
            Kind::Array(key) | Kind::Map(key) => {
                let is_map = matches!(this.node.kind, Kind::Map(_));
                let mut items = Items { left: valid(input.block())?, outer: this, key: *key };
                let value = if is_map { visitor.visit_map(&mut items) } else { visitor.visit_seq(&mut items) }?;
                if items.left == 0 {
                    Ok(value)
                } else {
                    Err(Error::custom("it has more items than this program takes"))
                }
            }
            Kind::Record(record) => {
                let mut fields = Fields { outer: this, left: &record.fields };
                let value = visitor.visit_map(&mut fields)?;
                if fields.left.is_empty() {
                    Ok(value)
                } else {
                    Err(Error::custom("it has more fields than this program takes"))
                }
            }
        }
    }

    numbers!(visit_i64: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64);
    numbers!(visit_u64: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    numbers!(visit_i128: deserialize_i128 deserialize_u128);
    numbers!(visit_f64: deserialize_f32 deserialize_f64);
    forward!(deserialize_str: deserialize_string deserialize_char deserialize_identifier);
    forward!(deserialize_bytes: deserialize_byte_buf);

    #[inline]
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut this = self.branch()?;
        if this.has_bytes() && this.node.logical.is_none() {
            return visitor.visit_borrowed_str(utf8(this.bytes()?)?);
        }
        this.deserialize_any(visitor)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut this = self.branch()?;
        if this.has_bytes() { visitor.visit_borrowed_bytes(this.bytes()?) } else { this.deserialize_any(visitor) }
    }

    #[inline]
    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_bytes(visitor)
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let this = self.branch()?;
        if matches!(this.node.kind, Kind::Null) { visitor.visit_none() } else { visitor.visit_some(this) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    /// A variant stands for a symbol or a text, or else for the type that it is named after.
    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, variants: &[&str], visitor: V) -> Result<V::Value, Error> {
        let mut this = self.branch()?;
        let is_text = matches!(this.node.kind, Kind::Enum(_) | Kind::String);
        match variants.iter().find(|variant| this.node.kind.is_called(variant)) {
            Some(variant) if this.reader.is_one_of_several || !is_text => visitor.visit_enum(Branch(this, variant)),
            // An older version of a union may have had only this branch beside null.
            Some(variant) if !variants.contains(&this.peek_text()?) => visitor.visit_enum(Branch(this, variant)),
            _ if is_text => visitor.visit_enum(BorrowedStrDeserializer::new(this.text()?)),
            _ => {
                Err(Error::custom(format_args!("it has a {}, and this program's enum has no such variant", this.node)))
            }
        }
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_ignored_any(de::IgnoredAny).and_then(|_| visitor.visit_unit())
    }

    serde::forward_to_deserialize_any!(bool unit seq tuple tuple_struct map struct);
}

/// An array's or a map's.
struct Items<'a, 'de> {
    outer: Datum<'a, 'de>,
    key: Key,
    /// In this block. Zero is the end.
    left: u64,
}

impl<'de> Items<'_, 'de> {
    #[inline]
    fn value<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        let value = seed.deserialize(self.outer.inner(self.key, "")?)?;
        self.left = if self.left > 1 { self.left - 1 } else { valid(self.outer.reader.input.block())? };
        Ok(value)
    }
}

impl<'de> de::SeqAccess<'de> for Items<'_, 'de> {
    type Error = Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        (self.left > 0).then(|| self.value(seed)).transpose()
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.left.min(256) as usize)
    }
}

impl<'de> de::MapAccess<'de> for Items<'_, 'de> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        static KEY: Node = Node { kind: Kind::String, logical: None };
        (self.left > 0).then(|| seed.deserialize(Datum { node: &KEY, ..self.outer.inner(self.key, "")? })).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.value(seed)
    }
}

struct Fields<'a, 'de> {
    outer: Datum<'a, 'de>,
    left: &'de [Field],
}

impl<'de> de::MapAccess<'de> for Fields<'_, 'de> {
    type Error = Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        self.left.first().map(|field| seed.deserialize(BorrowedStrDeserializer::new(&field.name))).transpose()
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        let field = valid(self.left.split_off_first().ok_or("a record has no more fields"))?;
        seed.deserialize(self.outer.inner(field.key, &field.name)?)
    }
}

/// A union's branch, and the variant for it.
struct Branch<'a, 'de>(Datum<'a, 'de>, &'a str);

impl<'a, 'de> de::EnumAccess<'de> for Branch<'a, 'de> {
    type Error = Error;
    type Variant = Datum<'a, 'de>;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self::Variant), Error> {
        self.0.reader.is_one_of_several = false;
        Ok((seed.deserialize(StrDeserializer::new(self.1))?, self.0))
    }
}

impl<'de> de::VariantAccess<'de> for Datum<'_, 'de> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        self.deserialize_ignored_any(de::IgnoredAny).map(drop)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_any(visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, _: &[&str], visitor: V) -> Result<V::Value, Error> {
        self.deserialize_any(visitor)
    }
}
