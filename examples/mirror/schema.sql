-- The tables of the `mirror` example. Run this once, before it first starts.

CREATE TABLE mirror_rows (
    topic text,
    key text,
    value jsonb NOT NULL,
    PRIMARY KEY (topic, key)
);

CREATE TABLE mirror_offsets (
    topic text,
    partition integer,
    next_offset bigint NOT NULL,
    PRIMARY KEY (topic, partition)
);
