package zarrkey

import (
	"encoding/json"
	"path"
)

// Metadata is what the checks need to know about the value of a key for which [OpensArrays] is true.
type Metadata struct {
	IsArray bool
	// Consolidated has the metadata keys that a group's metadata contains copies of, relative to the group's folder.
	Consolidated map[string]bool
}

// Parse examines the value of a metadata key. A value that is not valid JSON has no consolidated copies, and counts as
// an array only if the key is named .zarray.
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
