// The benchmark's driver for franz-go. tests/peers/build describes its arguments.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"runtime/debug"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	// With encoding/json, which is several times slower, the decoder would hide the client.
	"github.com/goccy/go-json"
	"github.com/hamba/avro/v2"
	"github.com/twmb/franz-go/pkg/kgo"
)

const usage = "usage: franz-go BROKERS TOPIC GROUP MESSAGES nothing|json|avro:SCHEMA CONCURRENCY"

type order struct {
	ID       int64  `json:"id" avro:"id"`
	Customer string `json:"customer" avro:"customer"`
	Note     string `json:"note" avro:"note"`
	Items    []item `json:"items" avro:"items"`
}

type item struct {
	SKU      string `json:"sku" avro:"sku"`
	Quantity int32  `json:"quantity" avro:"quantity"`
	Cents    int64  `json:"cents" avro:"cents"`
}

// What the work adds to, so that the compiler keeps it.
var sink int

func main() {
	if len(os.Args) != 7 {
		log.Fatal(usage)
	}
	brokers, topic, group, work := os.Args[1], os.Args[2], os.Args[3], os.Args[5]
	wanted, err := strconv.Atoi(os.Args[4])
	if err != nil || wanted < 1 {
		log.Fatal(usage)
	}
	decode := decoder(work)

	// The live heap is small, so the default of 100 collects very often.
	debug.SetGCPercent(400)
	client, err := kgo.NewClient(
		kgo.SeedBrokers(strings.Split(brokers, ",")...),
		kgo.ConsumerGroup(group),
		kgo.ConsumeTopics(topic),
		kgo.ConsumeResetOffset(kgo.NewOffset().AtStart()),
		kgo.FetchMaxPartitionBytes(8<<20),
		kgo.WithPools(new(pools)),
	)
	check(err)

	var began clocks
	handled := 0
	for handled < wanted {
		fetches := client.PollFetches(context.Background())
		check(fetches.Err())
		if handled == 0 {
			began = readClocks()
		}
		fetches.EachRecord(func(record *kgo.Record) {
			if decode != nil {
				var decoded order
				check(decode(record.Value, &decoded))
				sink += len(decoded.Items)
			} else {
				sink += len(record.Value)
			}
			handled++
			record.Recycle()
		})
	}
	ended := readClocks()

	check(client.CommitUncommittedOffsets(context.Background()))
	client.Close()
	fmt.Printf(`{"handled":%d,"seconds":%f,"cpu_seconds":%f,"peak_resident_bytes":%d}`+"\n",
		handled, ended.wall.Sub(began.wall).Seconds(), (ended.cpu - began.cpu).Seconds(), peakResidentBytes())
}

// decoder is nil if the work is nothing.
func decoder(work string) func([]byte, any) error {
	if definition, ok := strings.CutPrefix(work, "avro:"); ok {
		schema := avro.MustParse(definition)
		// It skips the prefix, where a registry's client would look the schema up.
		return func(value []byte, into any) error { return avro.Unmarshal(schema, value[5:], into) }
	}
	if work == "json" {
		return json.Unmarshal
	}
	if work != "nothing" {
		log.Fatal(usage)
	}
	return nil
}

// pools lets the client reuse the memory of recycled records.
type pools struct{ records, bytes sync.Pool }

func (p *pools) GetRecords(n int) []kgo.Record {
	if records, _ := p.records.Get().([]kgo.Record); cap(records) >= n {
		return records[:n]
	}
	return make([]kgo.Record, n)
}

func (p *pools) PutRecords(records []kgo.Record) { p.records.Put(records) }

func (p *pools) GetDecompressBytes(compressed []byte, _ kgo.CompressionCodecType) []byte {
	if bytes, ok := p.bytes.Get().([]byte); ok {
		return bytes
	}
	return make([]byte, 0, 4*len(compressed))
}

func (p *pools) PutDecompressBytes(bytes []byte) { p.bytes.Put(bytes) }

type clocks struct {
	wall time.Time
	cpu  time.Duration
}

func readClocks() clocks {
	var used syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &used))
	return clocks{time.Now(), time.Duration(used.Utime.Nano() + used.Stime.Nano())}
}

func peakResidentBytes() int64 {
	status, err := os.ReadFile("/proc/self/status")
	check(err)
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	var kibibytes int64
	_, err = fmt.Sscan(peak, &kibibytes)
	check(err)
	return kibibytes * 1024
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
