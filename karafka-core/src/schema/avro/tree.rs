//! A program's value, as serde describes it. Choosing a union's branch needs all of it.

use std::borrow::Cow;

use serde::de::value::Error;
use serde::ser::{self, Error as _, Serialize, Serializer};

pub(super) enum Tree {
    Null,
    Boolean(bool),
    Integer(i128),
    Float(f32),
    Double(f64),
    Text(Cow<'static, str>),
    Bytes(Vec<u8>),
    List(Vec<Tree>),
    Map(Vec<(Cow<'static, str>, Tree)>),
    /// A variant without content.
    Symbol(&'static str),
    /// A struct, or another variant.
    Named(&'static str, Box<Tree>),
}

impl Tree {
    pub(super) fn of<T: Serialize + ?Sized>(value: &T) -> Result<Self, Error> {
        value.serialize(Builder)
    }
}

struct Builder;

/// The content of a list or a map, so far.
#[derive(Default)]
struct Parts {
    name: Option<&'static str>,
    keys: Option<Vec<Cow<'static, str>>>,
    values: Vec<Tree>,
}

impl Parts {
    fn list(name: Option<&'static str>) -> Result<Self, Error> {
        Ok(Self { name, ..Self::default() })
    }

    fn map(name: Option<&'static str>) -> Result<Self, Error> {
        Ok(Self { name, keys: Some(Vec::new()), values: Vec::new() })
    }

    fn push<T: Serialize + ?Sized>(&mut self, key: Option<&'static str>, value: &T) -> Result<(), Error> {
        self.keys.iter_mut().for_each(|keys| keys.extend(key.map(Cow::Borrowed)));
        Tree::of(value).map(|value| self.values.push(value))
    }

    fn finish(self) -> Result<Tree, Error> {
        let content = match self.keys {
            Some(keys) => Tree::Map(keys.into_iter().zip(self.values).collect()),
            None => Tree::List(self.values),
        };
        Ok(self.name.into_iter().fold(content, |content, name| Tree::Named(name, content.into())))
    }
}

macro_rules! leaves {
    ($variant:ident: $($method:ident($kind:ty))*) => {$(
        fn $method(self, value: $kind) -> Result<Tree, Error> {
            Ok(Tree::$variant(value.into()))
        }
    )*};
}

type Label = &'static str;

impl Serializer for Builder {
    type Ok = Tree;
    type Error = Error;
    type SerializeSeq = Parts;
    type SerializeTuple = Parts;
    type SerializeTupleStruct = Parts;
    type SerializeTupleVariant = Parts;
    type SerializeMap = Parts;
    type SerializeStruct = Parts;
    type SerializeStructVariant = Parts;

    leaves!(Boolean: serialize_bool(bool));
    leaves!(Integer: serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64) serialize_i128(i128));
    leaves!(Integer: serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64));
    leaves!(Float: serialize_f32(f32));
    leaves!(Double: serialize_f64(f64));
    leaves!(Bytes: serialize_bytes(&[u8]));

    fn serialize_u128(self, value: u128) -> Result<Tree, Error> {
        value.try_into().map(Tree::Integer).map_err(Error::custom)
    }

    fn serialize_char(self, value: char) -> Result<Tree, Error> {
        Ok(Tree::Text(value.to_string().into()))
    }

    fn serialize_str(self, value: &str) -> Result<Tree, Error> {
        Ok(Tree::Text(value.to_owned().into()))
    }

    fn serialize_none(self) -> Result<Tree, Error> {
        Ok(Tree::Null)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<Tree, Error> {
        Tree::of(value)
    }

    fn serialize_unit(self) -> Result<Tree, Error> {
        Ok(Tree::Null)
    }

    fn serialize_unit_struct(self, name: Label) -> Result<Tree, Error> {
        Ok(Tree::Named(name, Tree::Null.into()))
    }

    fn serialize_unit_variant(self, _: Label, _: u32, variant: Label) -> Result<Tree, Error> {
        Ok(Tree::Symbol(variant))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Label, value: &T) -> Result<Tree, Error> {
        Tree::of(value)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: Label,
        _: u32,
        variant: Label,
        value: &T,
    ) -> Result<Tree, Error> {
        Ok(Tree::Named(variant, Tree::of(value)?.into()))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Parts, Error> {
        Parts::list(None)
    }

    fn serialize_tuple(self, _: usize) -> Result<Parts, Error> {
        Parts::list(None)
    }

    fn serialize_tuple_struct(self, _: Label, _: usize) -> Result<Parts, Error> {
        Parts::list(None)
    }

    fn serialize_tuple_variant(self, _: Label, _: u32, variant: Label, _: usize) -> Result<Parts, Error> {
        Parts::list(Some(variant))
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Parts, Error> {
        Parts::map(None)
    }

    fn serialize_struct(self, name: Label, _: usize) -> Result<Parts, Error> {
        Parts::map(Some(name))
    }

    fn serialize_struct_variant(self, _: Label, _: u32, variant: Label, _: usize) -> Result<Parts, Error> {
        Parts::map(Some(variant))
    }
}

macro_rules! parts {
    ($($trait:ident::$method:ident($($key:ident)?))*) => {$(
        impl ser::$trait for Parts {
            type Ok = Tree;
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $($key: Label,)? value: &T) -> Result<(), Error> {
                self.push(None$(.or(Some($key)))?, value)
            }

            fn end(self) -> Result<Tree, Error> {
                self.finish()
            }
        }
    )*};
}

parts! {
    SerializeSeq::serialize_element() SerializeTuple::serialize_element()
    SerializeTupleStruct::serialize_field() SerializeTupleVariant::serialize_field()
    SerializeStruct::serialize_field(key) SerializeStructVariant::serialize_field(key)
}

impl ser::SerializeMap for Parts {
    type Ok = Tree;
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        self.keys.get_or_insert_default().push(match Tree::of(key)? {
            Tree::Text(text) => text,
            Tree::Symbol(symbol) => symbol.into(),
            _ => return Err(Error::custom("a map's keys must be text")),
        });
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.push(None, value)
    }

    fn end(self) -> Result<Tree, Error> {
        self.finish()
    }
}
