package chunk

import (
	"bytes"
	"cmp"
	"encoding/json"
	"math"
	"slices"
	"strconv"
)

// Limits on what metadata may ask for.
const (
	maxMetadata = 16 << 20
	// maxStructure bounds the metadata outside the attributes. The attributes stay raw, but the rest takes many times
	// its size once it is parsed.
	maxStructure   = 64 << 10
	maxRank        = 32
	maxCompressors = 2
	maxCodecs      = 8
	maxChunk       = 1 << 30
	// maxShardChunks keeps a shard's index to 64 MiB.
	maxShardChunks = 1 << 22
	// maxExtent bounds every length, so that adding a chunk's length to an index cannot overflow.
	maxExtent = 1<<62 - 1
)

// document is the content of zarr.json.
type document struct {
	Format         int             `json:"zarr_format"`
	NodeType       string          `json:"node_type"`
	Shape          []int64         `json:"shape"`
	DataType       json.RawMessage `json:"data_type"`
	Grid           extension       `json:"chunk_grid"`
	KeyEncoding    extension       `json:"chunk_key_encoding"`
	FillValue      json.RawMessage `json:"fill_value"`
	Codecs         []extension     `json:"codecs"`
	Attributes     json.RawMessage `json:"attributes,omitempty"`
	DimensionNames []string        `json:"dimension_names,omitempty"`
	Transformers   []extension     `json:"storage_transformers,omitempty"`
}

// knownFields lists the JSON names of the fields of document.
var knownFields = []string{
	"zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding",
	"fill_value", "codecs", "attributes", "dimension_names", "storage_transformers",
}

// extension is Zarr's general form for a codec, a chunk grid or a key encoding: a name and an optional configuration.
type extension struct {
	Name          string          `json:"name"`
	Configuration json.RawMessage `json:"configuration,omitempty"`
}

func newExtension(name string, configuration map[string]any) extension {
	text, _ := json.Marshal(configuration) // numbers and strings always marshal
	return extension{name, text}
}

// UnmarshalJSON accepts a bare name as well as an object.
func (e *extension) UnmarshalJSON(text []byte) error {
	if bytes.HasPrefix(text, []byte(`"`)) {
		return json.Unmarshal(text, &e.Name)
	}
	type fields extension
	return json.Unmarshal(text, (*fields)(e))
}

// parseConfiguration unmarshals the configuration, if there is one, over the defaults that the caller has put in into.
func (e extension) parseConfiguration(into any) error {
	if e.Configuration == nil {
		return nil
	}
	if err := json.Unmarshal(e.Configuration, into); err != nil {
		return invalid("the configuration of %s: %.200s", e.Name, err)
	}
	return nil
}

// encode returns the zarr.json of a new array. It does not validate the spec.
func (s Spec) encode() ([]byte, error) {
	fill, err := json.Marshal(fillJSON(s.DataType, s.FillValue))
	if err != nil {
		return nil, invalid("fill value: %v", err)
	}
	d := document{
		Format: 3, NodeType: "array", Shape: append([]int64{}, s.Shape...), FillValue: fill,
		Grid:        newExtension("regular", map[string]any{"chunk_shape": append([]int64{}, s.ChunkShape...)}),
		KeyEncoding: newExtension("default", map[string]any{"separator": "/"}),
		Codecs:      []extension{newExtension("bytes", map[string]any{"endian": "little"})},
		Attributes:  s.Attributes, DimensionNames: s.DimensionNames,
	}
	d.DataType, _ = json.Marshal(s.DataType) // a string always marshals
	for _, codec := range s.Codecs {
		d.Codecs = append(d.Codecs, codec.extension())
	}
	text, err := json.Marshal(d)
	if err != nil {
		return nil, invalid("attributes: %v", err)
	}
	return text, nil
}

// metadata is a document that has been parsed and checked.
type metadata struct {
	shape    []int64
	dataType DataType
	// fill is the bytes of one element that has the fill value.
	fill []byte
	// keyShape is the shape of what one key stores: a chunk, or a shard if the array is sharded.
	keyShape []int64
	// keyPrefix and separator say how a key is spelled, such as "c" and "/" for c/0/1.
	keyPrefix, separator string
	chunks               *format
	// shards is nil unless the array is sharded.
	shards *sharding

	dimensionNames []string
	attributes     json.RawMessage
}

func parseMetadata(text []byte) (*metadata, error) {
	d, err := parseDocument(text)
	if err != nil {
		return nil, err
	}
	m := &metadata{shape: d.Shape, dimensionNames: d.DimensionNames, attributes: d.Attributes}
	var named extension
	if json.Unmarshal(d.DataType, &named) != nil || named.Name == "" {
		return nil, invalid("the array has no data type")
	}
	m.dataType = DataType(named.Name)
	if m.dataType.Size() == 0 {
		return nil, unsupported("data type", named.Name)
	}
	m.fill, err = parseFill(m.dataType, d.FillValue)
	// These three parts are independent of each other. The codecs depend on the grid.
	err = cmp.Or(err, m.parseGrid(d.Grid), m.parseKeyEncoding(d.KeyEncoding))
	if err != nil {
		return nil, err
	}
	if len(d.Codecs) == 1 && d.Codecs[0].Name == shardingCodec {
		m.shards, m.chunks, err = parseSharding(d.Codecs[0], m.dataType, m.keyShape)
	} else {
		m.chunks, err = parseFormat(d.Codecs, m.dataType, m.keyShape)
	}
	return m, err
}

// parseDocument unmarshals zarr.json and checks its top level. It checks the sizes before it parses the bulk of the
// text.
func parseDocument(text []byte) (*document, error) {
	if len(text) > maxMetadata {
		return nil, invalid("%s is longer than the limit of %d bytes", metadataKey, maxMetadata)
	}
	var bulk struct {
		Attributes json.RawMessage `json:"attributes"`
	}
	if err := json.Unmarshal(text, &bulk); err != nil {
		return nil, invalid("%s: %.200s", metadataKey, err)
	}
	if len(text)-len(bulk.Attributes) > maxStructure {
		return nil, invalid("%s has more than %d bytes outside its attributes", metadataKey, maxStructure)
	}
	var d document
	var fields map[string]json.RawMessage
	if err := cmp.Or(json.Unmarshal(text, &fields), json.Unmarshal(text, &d)); err != nil {
		return nil, invalid("%s: %.200s", metadataKey, err)
	}
	switch {
	case d.Format != 3 || d.NodeType != "array":
		return nil, invalid("%s describes a %.100q of format %d, not an array of format 3", metadataKey, d.NodeType, d.Format)
	case d.Shape == nil || len(d.Shape) > maxRank:
		return nil, invalid("an array needs a shape, of at most %d dimensions", maxRank)
	case d.DimensionNames != nil && len(d.DimensionNames) != len(d.Shape):
		return nil, invalid("%d names for %d dimensions", len(d.DimensionNames), len(d.Shape))
	case d.Attributes != nil && d.Attributes[0] != '{':
		return nil, invalid("the attributes are not a JSON object")
	case len(d.Transformers) > 0:
		return nil, unsupported("storage transformer", d.Transformers[0].Name)
	}
	for name, value := range fields {
		if !slices.Contains(knownFields, name) && !mayIgnore(value) {
			return nil, unsupported("metadata field", name)
		}
	}
	return &d, nil
}

// mayIgnore reports whether an unknown field says "must_understand": false, with which Zarr lets a reader skip it.
func mayIgnore(field json.RawMessage) bool {
	flags := struct {
		MustUnderstand bool `json:"must_understand"`
	}{true}
	return json.Unmarshal(field, &flags) == nil && !flags.MustUnderstand
}

func (m *metadata) parseGrid(grid extension) error {
	if grid.Name != "regular" {
		return unsupported("chunk grid", grid.Name)
	}
	var configuration struct {
		ChunkShape []int64 `json:"chunk_shape"`
	}
	if err := grid.parseConfiguration(&configuration); err != nil {
		return err
	}
	if _, fits := product(m.shape, int64(m.dataType.Size()), math.MaxInt64); !fits {
		return invalid("shape %v has a negative length, or more bytes than 63 bits can count", m.shape)
	}
	m.keyShape = configuration.ChunkShape
	return checkChunkShape(m.keyShape, len(m.shape))
}

func checkChunkShape(shape []int64, rank int) error {
	if len(shape) != rank {
		return invalid("a chunk shape has %d dimensions and the array %d", len(shape), rank)
	}
	if slices.ContainsFunc(shape, func(n int64) bool { return n < 1 || n > maxExtent }) {
		return invalid("chunk shape %v has a length that is not between 1 and %d", shape, maxExtent)
	}
	return nil
}

func (m *metadata) parseKeyEncoding(encoding extension) error {
	var configuration struct {
		Separator string `json:"separator"`
	}
	switch encoding.Name {
	case "default":
		m.keyPrefix, configuration.Separator = "c", "/"
	case "v2":
		configuration.Separator = "."
	default:
		return unsupported("chunk key encoding", encoding.Name)
	}
	if err := encoding.parseConfiguration(&configuration); err != nil {
		return err
	}
	m.separator = configuration.Separator
	if m.separator != "/" && m.separator != "." {
		return invalid("separator %.100q is not / or .", m.separator)
	}
	return nil
}

// keyOf returns the key of a chunk or shard, relative to the array's prefix.
func (m *metadata) keyOf(cell Box) string {
	key := []byte(m.keyPrefix)
	for i, start := range cell.Start {
		if len(key) > 0 {
			key = append(key, m.separator...)
		}
		key = strconv.AppendInt(key, start/m.keyShape[i], 10)
	}
	return cmp.Or(string(key), "0")
}
