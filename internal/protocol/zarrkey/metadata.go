package zarrkey

import (
	"encoding/json"
	"path"
)

// Metadata is what the guards need of a value for which [OpensArrays] holds.
type Metadata struct {
	IsArray bool
	// Consolidated has the paths, from its own folder, of the metadata that it has copies of.
	Consolidated map[string]bool
}

// Parse takes a value that is no JSON for neither an array nor a copy of one, unless its name says so.
func Parse(key string, value []byte) Metadata {
	var document struct {
		Type         string              `json:"node_type"`
		CopiesV2     map[string]struct{} `json:"metadata"`
		Consolidated struct {
			CopiesV3 map[string]struct{} `json:"metadata"`
		} `json:"consolidated_metadata"`
	}
	_ = json.Unmarshal(value, &document) // the fields stay empty
	m := Metadata{IsArray: hasName(key, MetadataV2) || document.Type == "array", Consolidated: map[string]bool{}}
	for name := range document.CopiesV2 {
		m.Consolidated[name] = true
	}
	for node := range document.Consolidated.CopiesV3 {
		m.Consolidated[path.Join(node, MetadataV3)] = true
	}
	return m
}
