// Files as people save them, and text that is no file at all.
#include <random>

#include "base/encoding.h"
#include "runtime/config/document/hjson.h"
#include "tests/runtime/config/support.h"

namespace fp8opt::test {
namespace {

using testing::HasSubstr;

constexpr const char* kPlain = R"({
  "train_batch_size": 500000000,
  "optimizer": {"type": "AdamW", "params": {"lr": 0.0003, "betas": [0.8, 0.95]}},
  "fp16": {"enabled": true, "loss_scale_window": 500},
  "fp8opt": {"groups": [{"name": "é 😀", "lr": 0.5}]}
})";

void expect_plain_settings(const std::string& bytes) {
  const ScratchFile file(bytes);
  const Config config = ResolvedConfig::from_file(file.path()).config;
  EXPECT_EQ(config.batch.total, 500'000'000);
  EXPECT_EQ(config.optimizer.lr, 0.0003);
  EXPECT_EQ(config.optimizer.beta2, 0.95);
  EXPECT_EQ(config.loss_scale.window, 500);
  ASSERT_EQ(config.groups.size(), 1);
  EXPECT_EQ(config.groups[0].name, "é 😀");
  EXPECT_EQ(config.to_json(), resolve(kPlain).to_json());
}

std::string with_line_ends(std::string_view text, std::string_view line_end) {
  std::string result;
  for (const char c : text) result += c == '\n' ? std::string(line_end) : std::string(1, c);
  return result;
}

std::string utf16(bool big_endian, bool mark) {
  std::u16string units = mark ? u"\uFEFF" : u"";
  const std::string_view plain = kPlain;
  const std::size_t name = plain.find("é");
  units.append(plain.begin(), plain.begin() + name);
  units += u"é 😀";
  units.append(plain.begin() + plain.find('"', name), plain.end());
  std::string bytes;
  for (const char16_t unit : units) {
    bytes += static_cast<char>(big_endian ? unit >> 8 : unit & 0xFF);
    bytes += static_cast<char>(big_endian ? unit & 0xFF : unit >> 8);
  }
  return bytes;
}

TEST(Syntax, EncodingsAndLineEnds) {
  expect_plain_settings(kPlain);
  expect_plain_settings(std::string("\xEF\xBB\xBF") + kPlain);
  expect_plain_settings(with_line_ends(std::string("# note\n") + kPlain, "\r\n"));
  expect_plain_settings(with_line_ends(std::string("# note\n") + kPlain, "\r"));
  expect_plain_settings(std::string("# caf\xE9, in Latin-1\n") + kPlain);
  expect_plain_settings(with_line_ends(kPlain, "\n\u00A0\u200B"));
  for (const bool big_endian : {false, true}) {
    for (const bool mark : {false, true}) expect_plain_settings(utf16(big_endian, mark));
  }
}

TEST(Syntax, CommentsAndTrailingCommas) {
  expect_plain_settings(R"(// first
    { # "train_batch_size": 1,
      "train_batch_size" /* a */ : /* b
      */ 5e8, // c
      "optimizer": {"type": "AdamW", "params": {"lr": 3E-4 /* d */, "betas": [0.8, 0.95,],},},
      "fp16": {"enabled": true # e
        , "loss_scale_window": 500.0,},
      "fp8opt": {"groups": [{"name": "\u00e9 \ud83d\ude00", "lr": 0.5},]},
    } /* last */)");
}

TEST(Syntax, HjsonWithoutBracesCommasOrQuotes) {
  expect_plain_settings(R"(
    train_batch_size: 500000000
    optimizer: {
      type: AdamW
      'params': {
        lr: 3e-4
        betas: [
          0.8
          0.95
        ]
      }
    }
    fp16: {enabled: true, loss_scale_window: 500}
    fp8opt: {groups: [{
      name:
        '''
        é 😀
        '''
      lr: 0.5
    }]})");
}

TEST(Syntax, NumbersAndBooleansInQuotesAndPythonsSpelling) {
  expect_plain_settings(R"({
    "train_batch_size": "5e8",
    "optimizer": {"type": 'adamw', "params": {"lr": "3e-4", "betas": [".8", " 0.95 "]}},
    "fp16": {
      "enabled": True,
      "consecutive_hysteresis": "false", "auto_cast": 0, "loss_scale_window": "500"},
    "fp8opt": {"groups": [{"name": "é 😀", "lr": "+0.5"}]}})");
}

TEST(Syntax, StringsFollowHjson) {
  const auto text = [](const char* document) { return detail::parse_document(document).items.at(0).text; };
  EXPECT_EQ(text("a: 3 apples, # and pears  \n"), "3 apples, # and pears");
  EXPECT_EQ(text("a: true story\n"), "true story");
  EXPECT_EQ(text(R"(a: "q\"\\\/\b\f\n\r\t # //")"), "q\"\\/\b\f\n\r\t # //");
  EXPECT_EQ(text(R"(a: "\ud800x")"), "\uFFFDx");
  EXPECT_EQ(text(R"(a: "\udc00\ud83d\ud83d\ude00\ud800\u0041")"), "\uFFFD\uFFFD\U0001F600\uFFFDA");
  EXPECT_EQ(text("a:\n  '''\n  one\n    two\n  '''"), "one\n  two");
  EXPECT_EQ(text("a: '''it's'''"), "it's");
}

TEST(Syntax, ErrorsGiveLineAndColumn) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"{\n  \"a\" 1\n}", "line 2, column 7: expected ':' after the key 'a', found '1'"},
      {"{\r\n\"é\": ,}", "line 2, column 6: expected a value"},
      {"{\n\"a\": {\n", "line 3, column 1: expected a '}' for the '{' of line 2"},
      {"{\"a\": [1, 2}", "line 1, column 12: expected a ']'"},
      {"{\"a\": \"open\n}", "line 1, column 12: expected a closing \""},
      {"{} {}", "line 1, column 4: expected the end of the text"},
      {"{\"a\": 1,,}", "line 1, column 9: expected a key"},
      {"{} /* open", "line 1, column 4: this comment is never closed"},
      {"a: '''open", "line 1, column 4: this string is never closed"},
      {R"({"a": "C:\data"})", "line 1, column 11: expected an escape"},
      {R"({"a": "\u12"})", "four hexadecimal digits"},
      {"{“a”: 1}", "line 1, column 2: quotes must be plain ones"},
      {R"({"fp16": {"enabled": auto}})", "'auto' on line 1 has no quotes"},
      {"{\"a\": {\"b\": 1,\n \"b\": 2}}", "line 2, column 2: duplicate key 'b', first on line 1"},
      {"{fp16\": {}}", "line 1, column 6: expected ':' after the key 'fp16'"},
      {"[1]", "expected an object"},
      {" // nothing\n", "the text is empty"},
      {std::string("{}\0{}", 5), "not text"},
      {std::string("{\0}", 3), "odd number of bytes"},
  };
  for (const auto& [text, message] : cases) EXPECT_THAT(refusal(text), HasSubstr(message));
}

TEST(Syntax, MessagesEscapeAndShortenWhatTheyQuote) {
  EXPECT_THAT(refusal(R"({"fp16": {"\u001b[2J": 1}})"), HasSubstr("fp16.\\x1b[2J"));
  EXPECT_THAT(refusal(R"({"gradient_clipping": "\u001b[2J"})"), HasSubstr("'\\x1b[2J'"));
  // A C1 control, an overlong slash, a surrogate, a line separator, a whole character and a cut one.
  EXPECT_THAT(refusal("gradient_clipping: \xC2\x9B\xC0\xAF\xED\xA0\x80\xE2\x80\xA8\xC3\xA9\xE2\x82"),
              HasSubstr(R"('\xc2\x9b\xc0\xaf\xed\xa0\x80\xe2\x80\xa8é\xe2\x82')"));
  EXPECT_LT(refusal("gradient_clipping: " + std::string(100'000, 'x')).size(), 200);
}

TEST(Syntax, LimitsAreRefused) {
  EXPECT_THAT(refusal("a:" + std::string(1'000'000, '[')), HasSubstr("nested more than 32 deep"));
  EXPECT_THAT(refusal(std::string(detail::kMaxDocumentBytes + 1, ' ')), HasSubstr("limit of 4.00 MiB"));
  EXPECT_THAT(error_of([] { Config::from_file("/dev/zero"); }), HasSubstr("/dev/zero: the text is larger"));
  std::string wide = "a: [";
  for (int i = 0; i < detail::kMaxValues; ++i) wide += "0,";
  EXPECT_THAT(refusal(wide), HasSubstr("more than 50000 values"));

  ConfigOptions options;
  std::string path = "fp8opt";
  for (int i = 0; i < 1000; ++i) path += ".a";
  options.overrides[path] = 1;
  EXPECT_THAT(refusal("{}", options), HasSubstr("is not the path of a setting"));
}

TEST(Syntax, UnreadableFilesAreIoErrors) {
  EXPECT_THAT(error_of<IoError>([] { Config::from_file("/no/such.json"); }),
              HasSubstr("'/no/such.json': No such file"));
  EXPECT_THAT(error_of<IoError>([] { Config::from_file(testing::TempDir()); }), HasSubstr("Is a directory"));
}

TEST(Syntax, DamagedTextIsRefusedOrGivesAValidConfig) {
  std::mt19937 random(1);
  const std::string_view alphabet = "{}[]:,\"'\\/*#\n -.e019au";
  int accepted = 0;
  constexpr int kTrials = 1500;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::string text = kPlain;
    text.replace(random() % text.size(), random() % 3, random() % 2, alphabet[random() % alphabet.size()]);
    if (refusal(text) != "accepted") continue;
    ++accepted;
    const std::string saved = resolve(text).to_json();
    ASSERT_EQ(resolve(saved).to_json(), saved) << text;
  }
  EXPECT_GT(accepted, 0);
  EXPECT_LT(accepted, kTrials);
}

}  // namespace
}  // namespace fp8opt::test
