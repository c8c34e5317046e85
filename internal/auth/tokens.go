package auth

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/kvstore"
)

// digest is the SHA-256 of a token's secret. Tokens are looked up by digest, so the time that a lookup takes reveals
// nothing about a secret.
type digest [sha256.Size]byte

func digestOf(secret string) digest { return sha256.Sum256([]byte(secret)) }

// digestPrefix marks a SECRET in the tokens file as a digest in hexadecimal.
const digestPrefix = "sha256:"

var (
	namePattern   = regexp.MustCompile(`^[\w.@-]{1,63}$`)
	secretPattern = regexp.MustCompile(`^[!-~]{16,512}$`)
	// linePattern matches NAME ROLE SECRET, an optional PREFIX that may be quoted, and an optional comment.
	linePattern = regexp.MustCompile(`^(\S+)\s+(\S+)\s+(\S+)(?:\s+("(?:[^"\\]|\\.)*"|[^"#\s]\S*))?(?:\s+#.*)?$`)
)

// parseTokens adds the tokens in text, one per line, to tokens. An error gives the line's number but none of its text.
func parseTokens(text string, tokens map[digest]*Grant) error {
	for number, line := range parse.Lines(text) {
		d, grant, err := parseToken(line)
		if err == nil && tokens[d] != nil {
			err = errors.New("another token has the same secret")
		}
		if err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
		tokens[d] = grant
	}
	return nil
}

// parseToken parses one line of NAME ROLE SECRET [PREFIX].
func parseToken(line string) (d digest, _ *Grant, err error) {
	fields := linePattern.FindStringSubmatch(line)
	if fields == nil {
		return d, nil, errors.New("it is not NAME ROLE SECRET, perhaps followed by a PREFIX")
	}
	name, secret, prefix := fields[1], fields[3], fields[4]
	role, err := ParseRole(fields[2])
	switch {
	case err != nil:
		return d, nil, err
	case !namePattern.MatchString(name):
		return d, nil, errBadName
	case !secretPattern.MatchString(secret):
		return d, nil, errors.New("the secret is not 16 to 512 characters of plain ASCII")
	}
	grant := &Grant{Name: name, Role: role}
	if prefix != "" {
		if prefix[0] == '"' {
			prefix, _ = strconv.Unquote(prefix)
		}
		if prefix == "" || len(prefix) > kvstore.MaxKeySize {
			return d, nil, errors.New("the prefix is empty, wrongly quoted or longer than a key")
		}
		grant.Prefixes = []string{prefix}
	}
	digits, isDigest := strings.CutPrefix(secret, digestPrefix)
	if !isDigest {
		return digestOf(secret), grant, nil
	} else if decoded, err := hex.DecodeString(digits); err == nil && len(decoded) == len(d) {
		return digest(decoded), grant, nil
	}
	return d, nil, errors.New("the digest is not 64 hexadecimal digits")
}

var errBadName = errors.New("the name is not 1 to 63 letters, digits and _.@-")

// readSecret returns the single secret in the file at path, or in text if path is empty. It returns "" if both are
// empty. what names the secret in errors.
func readSecret(what, text, path string) (_ string, err error) {
	if path != "" {
		text, err = parse.File(path)
		if err != nil {
			return "", secretFileError(what, err)
		}
	} else if text == "" {
		return "", nil
	}
	var lines []string
	for _, line := range parse.Lines(text) {
		lines = append(lines, line)
	}
	if len(lines) != 1 || !secretPattern.MatchString(lines[0]) {
		return "", fmt.Errorf("the %s is not one word of 16 to 512 characters of plain ASCII", what)
	}
	return lines[0], nil
}

// secretFileError reports an unreadable file without its path, in case the user passed the secret itself as the path.
func secretFileError(what string, err error) error {
	if cause := errors.Unwrap(err); cause != nil {
		err = cause
	}
	return fmt.Errorf("read the %s file: %w", what, err)
}
